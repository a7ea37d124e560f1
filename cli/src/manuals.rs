//! `uhca completions` and `uhca man-pages`: what a package installs beside the binary.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Command;
use clap_complete::Shell;

#[derive(clap::Args)]
pub struct Completions {
    /// The shell that is to read them
    #[arg(ignore_case = true)]
    shell: Shell,
}

#[derive(clap::Args)]
pub struct ManPages {
    /// Where they go, such as /usr/local/share/man/man1
    dir: PathBuf,
}

pub fn completions(arguments: &Completions, mut command: Command) -> Result<String> {
    let mut script = Vec::new();
    clap_complete::generate(arguments.shell, &mut command, "uhca", &mut script);
    Ok(String::from_utf8(script)?)
}

pub fn man_pages(ManPages { dir }: &ManPages, command: Command) -> Result<ExitCode> {
    std::fs::create_dir_all(dir)
        .and_then(|()| clap_mangen::generate_to(command, dir))
        .with_context(|| format!("cannot write man pages into {}", dir.display()))?;
    Ok(ExitCode::SUCCESS)
}
