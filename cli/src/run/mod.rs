//! `uhca run`: becomes a program whose RDMA libraries are served by the driver.

mod addresses;
mod child;
mod library;
pub mod shared;
mod traffic;

use std::env;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::{self, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result};
use uhca::cm::Hosts;
use uhca::{DeviceName, ModelCard};

use crate::output::{UsageError, print, remark};
use crate::parse::{model_card, seconds};
use traffic::TrafficMeter;

const DEVICE: &str = "UHCA_DEVICE";
const HOSTS: &str = "UHCA_HOSTS";
const WAIT: &str = "UHCA_WAIT";
/// The exit statuses that a shell gives for these failures.
const NOT_FOUND: u8 = 127;
const CANNOT_RUN: u8 = 126;

#[derive(clap::Args)]
pub struct Arguments {
    /// A PCI address such as 03:00.0; `fabric:DIR[:CARD]`; or `model[:CARD]`, which no other
    /// process can reach [default: UHCA_DEVICE; else the one card on vfio-pci, or --model
    /// connectx3 if the host has no card]
    #[arg(short, long, conflicts_with = "model")]
    device: Option<String>,
    /// Use a sinai, arbel, connectx2, connectx3 or connectx3pro on the model fabric that your
    /// programs share. This overrides UHCA_DEVICE
    #[arg(long, value_name = "CARD", value_parser = card)]
    model: Option<ModelCard>,
    /// Where that shared fabric is. Programs with another DIR do not meet [default: /tmp/uhca-UID]
    #[arg(long, value_name = "DIR", env = "UHCA_FABRIC_DIR")]
    fabric_dir: Option<OsString>,
    /// How long to wait for an active port once the card is open, which resets it
    #[arg(long, value_name = "SECONDS", env = WAIT, default_value = "30", value_parser = seconds, allow_negative_numbers = true)]
    wait: Duration,
    /// When the program has ended, say on stderr how many cards its processes opened, and the
    /// packets and bytes that those sent and received
    #[arg(long, conflicts_with = "addresses")]
    traffic: bool,
    /// As --traffic, and turn a success into status 1 unless at least BYTES, such as 64K, were sent
    /// or received [default: 1]
    #[arg(long, value_name = "BYTES", num_args = 0..=1, require_equals = true, default_missing_value = "1", value_parser = traffic::min_bytes, conflicts_with = "addresses")]
    require_traffic: Option<u64>,
    /// Run nothing, and list the IP addresses of the subnet's ports
    #[arg(long, conflicts_with = "program")]
    addresses: bool,
    /// A program that uses libibverbs, librdmacm or libfabric, and its arguments
    #[arg(required_unless_present = "addresses", trailing_var_arg = true)]
    program: Vec<OsString>,
}

fn card(name: &str) -> Result<ModelCard, String> {
    model_card(name).map(|spec| ModelCard::named(spec.name).unwrap_or_default())
}

/// Where the program's card is.
enum CardChoice {
    Named(DeviceName),
    Shared(ModelCard, &'static str),
}

impl Arguments {
    fn choice(&mut self) -> Result<CardChoice, UsageError> {
        if let Some(card) = self.model.take() {
            return Ok(CardChoice::Shared(card, "this is the software model"));
        }
        let inherited = || Some(env::var_os(DEVICE)?.to_string_lossy().into_owned());
        let given = self.device.clone().or_else(inherited);
        match given.filter(|name| !name.trim().is_empty()) {
            Some(given) => (given.parse().map(CardChoice::Named))
                .map_err(|error: uhca::Error| UsageError(error.to_string())),
            None => match DeviceName::choose() {
                Ok(DeviceName::Model(card)) => Ok(CardChoice::Shared(
                    card,
                    "this host has no supported card, so this is the software model",
                )),
                Ok(name) => Ok(CardChoice::Named(name)),
                Err(error) => Err(UsageError(format!(
                    "{error}. For a model that programs share, give --model connectx3"
                ))),
            },
        }
    }

    /// The device's name, and for the shared fabric the lease that keeps it running.
    fn resolve(&self, choice: CardChoice) -> Result<(DeviceName, Option<OwnedFd>)> {
        match choice {
            CardChoice::Named(DeviceName::Fabric { dir, card }) => {
                let dir = absolute_dir(dir)?;
                Ok((DeviceName::Fabric { dir, card }, None))
            }
            CardChoice::Named(name) => Ok((name, None)),
            CardChoice::Shared(card, notice) => {
                let given = self.fabric_dir.as_ref().filter(|dir| !dir.is_empty());
                let dir = absolute_dir(given.map_or_else(shared::default_dir, PathBuf::from))?;
                let lease = shared::lease(&dir)
                    .with_context(|| format!("cannot share a fabric in {}", dir.display()))?;
                let name = DeviceName::Fabric { dir, card };
                remark(&format!("{notice}: {name}"));
                Ok((name, Some(lease)))
            }
        }
    }
}

/// Becomes the program by `exec`, unless its traffic is to be reported afterwards.
pub fn run(mut arguments: Arguments) -> Result<ExitCode> {
    let choice = arguments.choice()?;
    let hosts = Hosts::from_env().map_err(|error| UsageError(error.to_string()))?;
    if arguments.addresses {
        let (name, _lease) = arguments.resolve(choice)?;
        return print(addresses::list(name, &hosts, arguments.wait)?);
    }
    let mut program = Command::new(&arguments.program[0]);
    program.args(&arguments.program[1..]);
    program.envs(library::environment()?);
    program.env(WAIT, arguments.wait.as_secs_f64().to_string());
    if let Some(path) = env::var_os(HOSTS).filter(|path| !path.is_empty()) {
        program.env(HOSTS, path::absolute(path)?);
    }
    let (name, _lease) = arguments.resolve(choice)?;
    program.env(DEVICE, name.to_string());
    let error = match arguments.require_traffic.or(arguments.traffic.then_some(0)) {
        None => program.exec(),
        Some(min_bytes) => {
            let meter = TrafficMeter::attach(&mut program, min_bytes)?;
            match child::spawn(&mut program) {
                Ok(child) => return meter.wait(child),
                Err(error) => error,
            }
        }
    };
    let name = &arguments.program[0];
    let is_amount = name
        .to_str()
        .is_some_and(|it| traffic::min_bytes(it).is_ok());
    let advice = match arguments.require_traffic {
        Some(_) if is_amount => "; to give an amount, write --require-traffic=BYTES",
        _ => "",
    };
    remark(&format!("cannot run {name:?}: {error}{advice}"));
    Ok(match error.kind() {
        ErrorKind::NotFound => NOT_FOUND.into(),
        _ => CANNOT_RUN.into(),
    })
}

/// `dir` in a form that a device's name can hold, and that is still right after a `chdir`.
fn absolute_dir(dir: PathBuf) -> Result<PathBuf> {
    let dir = path::absolute(dir).context("cannot find the current directory")?;
    match dir.to_str() {
        Some(text) if text.trim() == text => Ok(dir),
        _ => Err(UsageError(format!(
            "{dir:?} is not UTF-8, or ends in a blank; choose another directory for the fabric"
        )))?,
    }
}
