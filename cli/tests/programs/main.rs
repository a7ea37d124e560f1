//! Debian's own programs, and small ones of ours in C, under `uhca run`.

#![allow(dead_code)]

mod harness;
mod libfabric;
