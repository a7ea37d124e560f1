//! Finding the shared object, and having a program load it.

use std::env;
use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

const FILE: &str = "libuhca_fi.so";
const OVERRIDE: &str = "UHCA_LIBRARY";
const ELF_MAGIC: [u8; 4] = *b"\x7fELF";
/// The library's places, from the command's directory: where Cargo builds it, and where a package
/// installs it.
const SEARCH_DIRS: [&str; 2] = ["", "../lib/uhca"];

/// The variables with which the dynamic linker and libfabric load the library.
pub fn environment() -> Result<[(&'static str, OsString); 2]> {
    let library = find()?;
    // The dynamic linker would skip a bad file or path with a warning, and leave the program to the
    // system's libraries.
    let mut start = [0; ELF_MAGIC.len()];
    (File::open(&library).and_then(|mut file| file.read(&mut start)))
        .with_context(|| format!("cannot read {}", library.display()))?;
    ensure!(
        start == ELF_MAGIC,
        "{} is no shared object; give the path of {FILE} in {OVERRIDE}",
        library.display()
    );
    ensure!(
        !(library.as_os_str().as_bytes().iter()).any(|byte| b" :".contains(byte)),
        "LD_PRELOAD cannot name {library:?}, which has a blank or a colon in it; copy it to a \
         plainer place, and name that in {OVERRIDE}"
    );
    let dir = library.parent().unwrap_or(&library);
    Ok([
        appended("LD_PRELOAD", &library),
        appended("FI_PROVIDER_PATH", dir),
    ])
}

fn find() -> Result<PathBuf> {
    let existing = |path: &Path| path.canonicalize().ok().filter(|path| path.is_file());
    if let Some(given) = env::var_os(OVERRIDE).filter(|given| !given.is_empty()) {
        return existing(given.as_ref()).with_context(|| {
            format!("{OVERRIDE} is {given:?}, which is not a file; give the path of {FILE}")
        });
    }
    let command = env::current_exe().context("cannot find this command's own file")?;
    let places = SEARCH_DIRS.map(|place| command.with_file_name(place).join(FILE));
    match places.iter().find_map(|place| existing(place)) {
        Some(library) => Ok(library),
        None => bail!(
            "there is no {} or {}. `cargo run` and `cargo install` make only the command: run \
             `cargo build --release` in uhca's source tree, then use target/release/uhca, or set \
             {OVERRIDE} to the full path of target/release/{FILE}",
            places[0].display(),
            places[1].display()
        ),
    }
}

/// A list with `entry` in it once. The user's own stay first, as a sanitizer's runtime must.
fn appended(variable: &'static str, entry: &Path) -> (&'static str, OsString) {
    let mut list = env::var_os(variable).unwrap_or_default();
    if !env::split_paths(&list).any(|listed| listed == entry) {
        if !list.is_empty() {
            list.push(":");
        }
        list.push(entry);
    }
    (variable, list)
}
