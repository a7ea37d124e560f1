//! Which calls our library takes from a real one.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use crate::harness::{Rig, Running};

/// The functions of one of the system's libraries that ours does not replace.
pub fn left_to(library: &str) -> BTreeSet<String> {
    let mut find = Command::new("cc");
    find.arg(format!("-print-file-name={library}"));
    let theirs = exports(Path::new(Running::start(find).succeeds().trim()));
    &theirs - &exports(&Rig::new().library())
}

/// The functions that `library` exports, less those that only rdma-core's providers call.
fn exports(library: &Path) -> BTreeSet<String> {
    let mut nm = Command::new("nm");
    nm.args(["--dynamic", "--defined-only"]).arg(library);
    let listing = Running::start(nm).succeeds();
    let functions = listing.lines().filter_map(|line| line.split(" T ").nth(1));
    let public = functions.filter(|name| !name.contains("IBVERBS_PRIVATE"));
    let names = public.filter_map(|name| name.split('@').next());
    names.map(String::from).collect()
}
