//! The library's threads and its handler for `exit` outlast a `dlclose`, so its code must too.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
