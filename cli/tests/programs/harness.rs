//! A private fabric, and programs on it that run as a user other than root.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::io::Read;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nix::sys::signal::killpg;
use nix::unistd::{Pid, geteuid};
use serde_json::Value;
use tempfile::TempDir;
use uhca_tests::assert_contains;
use uhca_tests::child::{Child, HUNG, Signal};

/// The flags of `uhca fabric` for eager cards, and for seeded ones.
pub const SCHEDULES: [&str; 2] = ["", "--seed 1"];
/// With this variable, every program runs on seeded cards.
pub const SEED: &str = "UHCA_SEED";
/// The address that tests give for a real card, which takes no seed.
const NO_SUCH_CARD: &str = "ffff:ff:1f.7";
const NOBODY: u32 = 65534;
const LIBRARY: &str = "libuhca_fi.so";

/// A directory with `uhca` and its library in it, and a fabric. Dropping it checks that no driver
/// broke a rule of the model's.
pub struct Host {
    fabric: Option<Running>,
    dir: TempDir,
}

impl Host {
    pub fn new() -> Self {
        Self::with_fabric("")
    }

    /// With these flags for `uhca fabric`.
    pub fn with_fabric(flags: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let built = Path::new(env!("CARGO_BIN_EXE_uhca"));
        // Cargo has built the library as a dependency of these tests, and left it beside them.
        let library = std::env::current_exe().unwrap().with_file_name(LIBRARY);
        // The build directory may be closed to `nobody`.
        for file in [built, &library] {
            install(file, &dir.path().join(file.file_name().unwrap()));
        }
        if geteuid().is_root() {
            chown(dir.path(), Some(NOBODY), Some(NOBODY)).unwrap();
        }
        let mut host = Self { fabric: None, dir };
        let mut fabric = host.uhca(&format!("fabric {flags} --dir"));
        fabric.arg(host.dir().join("fabric"));
        let mut fabric = Running::start(fabric);
        fabric.await_text("ready");
        host.fabric = Some(fabric);
        host
    }

    /// Where programs run, and may write.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub fn fabric(&self) -> &Running {
        self.fabric.as_ref().unwrap()
    }

    /// The cards that have joined the fabric so far, as its report has them.
    pub fn joined_cards(&mut self) -> Vec<Value> {
        let fabric = self.fabric.as_mut().unwrap();
        let known = fabric.output().len();
        fabric.signal(Signal::SIGUSR1);
        fabric.await_that("its counters", |fabric| {
            fabric.output()[known..].contains("}\n")
        });
        let mut report: Value = fabric.output()[known..].parse().unwrap();
        serde_json::from_value(report["joined_cards"].take()).unwrap()
    }

    /// The shared object.
    pub fn library(&self) -> PathBuf {
        self.dir().join(LIBRARY)
    }

    /// What `-d` calls a new `card` on the fabric.
    pub fn device(&self, card: &str) -> String {
        format!("fabric:{}/fabric:{card}", self.dir().display())
    }

    /// `program`, as the user. None of our own environment is passed on, but for `UHCA_SEED`.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.dir()).env_clear();
        command.env("PATH", "/usr/local/bin:/usr/bin:/bin");
        command.envs(["HOME", "TMPDIR", "XDG_RUNTIME_DIR"].map(|name| (name, self.dir())));
        command.envs(std::env::var_os(SEED).map(|seed| (SEED, seed)));
        if geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    pub fn uhca(&self, words: &str) -> Command {
        let mut command = self.command(self.dir().join("uhca"));
        command.args(words.split_whitespace());
        if words.contains(NO_SUCH_CARD) {
            command.env_remove(SEED);
        }
        command
    }

    /// The program and arguments in `words`, under `uhca run` with a new `card`.
    pub fn under(&self, card: &str, words: &str) -> Command {
        let mut command = self.uhca("run -d");
        command.args([&self.device(card), "--"]);
        command.args(words.split_whitespace());
        command
    }

    pub fn run(&self, card: &str, words: &str) -> Running {
        Running::start(self.under(card, words))
    }

    /// As [`Self::run`], with one more variable in its environment.
    pub fn run_with(&self, card: &str, words: &str, [name, value]: [&str; 2]) -> Running {
        let mut command = self.under(card, words);
        command.env(name, value);
        Running::start(command)
    }

    /// Builds the files in `c/NAME`, and gives the program's path.
    pub fn compile(&self, name: &str, flags: &[&str]) -> String {
        self.compile_with("cc", name, flags)
    }

    pub fn compile_with(&self, compiler: &str, name: &str, flags: &[&str]) -> String {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/programs/c");
        let files = folder.join(name).read_dir().unwrap();
        let files = files.map(|file| file.unwrap().path());
        let sources = files.filter(|path| path.extension().is_some_and(|it| it == "c"));
        let program = self.dir().join(name);
        let mut compiler = Command::new(compiler);
        compiler.args(["-D_GNU_SOURCE", "-Wall", "-Wextra", "-Werror", "-o"]);
        compiler.arg(&program).args(sources).args(flags);
        Running::start(compiler).succeeds();
        fs::set_permissions(&program, Permissions::from_mode(0o755)).unwrap();
        program.display().to_string()
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        if let Some(fabric) = self.fabric.take().filter(|_| !thread::panicking()) {
            fabric.signal(Signal::SIGTERM);
            fabric.succeeds();
        }
    }
}

/// A copy is made by another process: a program cannot be run while any child of ours has inherited
/// a descriptor that writes it.
fn install(from: &Path, to: &Path) {
    let is_public = from.metadata().unwrap().permissions().mode() & 0o005 == 0o005;
    if !is_public || fs::hard_link(from, to).is_err() {
        let mut copy = Command::new("install");
        copy.args([from, to]);
        Running::start(copy).succeeds();
    }
}

/// Checks that a run ends with `status`, and says `phrase`.
#[track_caller]
pub fn assert_fails(command: Command, status: i32, phrase: &str) {
    let (ended, output) = Running::start(command).ends();
    assert_eq!(ended.code(), Some(status), "{output}");
    assert_contains(&output, phrase);
}

/// A program whose stdout and stderr are collected together. Dropping it ends its process group.
pub struct Running {
    what: String,
    child: Child,
    output: Arc<Mutex<Vec<u8>>>,
    reader: JoinHandle<()>,
}

impl Running {
    pub fn start(mut command: Command) -> Self {
        let words = [command.get_program()]
            .into_iter()
            .chain(command.get_args());
        let what = words.collect::<Vec<_>>().join(OsStr::new(" "));
        let what = what.display().to_string();
        let (mut from, to) = std::io::pipe().unwrap();
        command.stdin(Stdio::null()).process_group(0);
        let child = Child::spawn(command.stdout(to.try_clone().unwrap()).stderr(to));
        let child = child.unwrap_or_else(|error| panic!("cannot run {what}: {error}"));
        let output = Arc::<Mutex<Vec<u8>>>::default();
        let collected = output.clone();
        let reader = thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(count @ 1..) = from.read(&mut bytes) {
                collected.lock().unwrap().extend(&bytes[..count]);
            }
        });
        Self {
            what,
            child,
            output,
            reader,
        }
    }

    pub fn pid(&self) -> Pid {
        self.child.pid()
    }

    pub fn signal(&self, signal: Signal) {
        self.child.signal(signal);
    }

    /// What it has printed so far. C's stdout is buffered here, unless under `stdbuf -oL`.
    pub fn output(&self) -> String {
        String::from_utf8_lossy(&self.output.lock().unwrap()).into()
    }

    /// Whether it has ended, and its children have closed its output.
    fn is_over(&mut self) -> bool {
        self.reader.is_finished() && self.child.has_ended()
    }

    /// Waits until `done`, which must come before the end of its output.
    #[track_caller]
    pub fn await_that(&mut self, what: &str, mut done: impl FnMut(&mut Self) -> bool) {
        let start = Instant::now();
        loop {
            let is_over = self.is_over();
            if done(self) {
                return;
            }
            assert!(
                !is_over && start.elapsed() < HUNG,
                "waited in vain for {what}, from `{}` ({:?}):\n{}",
                self.what,
                self.child.try_wait(),
                self.output()
            );
            thread::sleep(Duration::from_millis(5));
        }
    }

    #[track_caller]
    pub fn await_text(&mut self, text: &str) {
        self.await_that(text, |running| running.output().contains(text));
    }

    /// Waits until it listens on a TCP `port`, without connecting to it.
    #[track_caller]
    pub fn await_listener(&mut self, port: u16) {
        const LISTENING: &str = "0A";
        let address = format!(":{port:04X}");
        let is_it = |line: &str| {
            let fields: Vec<&str> = line.split_whitespace().collect();
            fields[1].ends_with(&address) && fields[3] == LISTENING
        };
        self.await_that("a listener", |_| {
            let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(fs::read_to_string);
            (tables.iter().flatten()).any(|table| table.lines().any(is_it))
        });
    }

    /// How it ends, and all that it and its children print.
    #[track_caller]
    pub fn ends(mut self) -> (ExitStatus, String) {
        self.await_that("the end", Self::is_over);
        (self.child.wait().unwrap(), self.output())
    }

    /// The same, for an end that must be a success.
    #[track_caller]
    pub fn succeeds(self) -> String {
        let what = self.what.clone();
        let (status, output) = self.ends();
        assert!(status.success(), "`{what}`: {status}\n{output}");
        output
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // The group's number is ours while its leader is not waited for, or a member holds the pipe.
        if !self.is_over() {
            let _ = killpg(self.pid(), Signal::SIGKILL);
        }
    }
}
