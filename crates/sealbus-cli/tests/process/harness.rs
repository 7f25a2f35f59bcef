//! A domain in a temporary folder, and the processes in it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::ops::Range;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

/// The longest wait for anything. No test depends on speed: this only turns a hang into a failure.
const TIMEOUT: Duration = Duration::from_secs(120);

static COUNTER: AtomicU32 = AtomicU32::new(1);

/// Polls `condition` until it holds. Panics, naming `what` was awaited, if it never does.
///
/// Each pause is three times as long as the last check took, within limits. So a cheap check notices a change at once,
/// and one that starts a process leaves the CPU to the processes under test.
#[track_caller]
pub(crate) fn eventually(what: impl Fn() -> String, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        let began = Instant::now();
        if condition() {
            return;
        }
        assert!(Instant::now() < deadline, "gave up waiting: {}", what());
        thread::sleep((3 * began.elapsed()).clamp(Duration::from_millis(10), Duration::from_millis(250)));
    }
}

/// The events `{"n":..}`, one on each line.
pub(crate) fn numbered(range: Range<u64>) -> String {
    range.map(|number| format!("{{\"n\":{number}}}\n")).collect()
}

/// The `sealbus-broker` that `SEALBUS_BROKER` names, which then runs in place of `sealbus broker`.
pub(crate) fn broker_program() -> Option<String> {
    std::env::var("SEALBUS_BROKER").ok()
}

pub(crate) fn files_under(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

/// A domain in a temporary folder, with the servers that run in it.
///
/// Homes are subfolders, named after their nodes. The authority's is `admin`.
pub(crate) struct Domain {
    pub(crate) authority: Option<Process>,
    pub(crate) relay: Option<Process>,
    /// The relays of a network, by name.
    pub(crate) relays: BTreeMap<String, Process>,
    /// The network namespace in which the domain's commands run. `None` for this process's own.
    pub(crate) namespace: Option<String>,
    /// The loopback address that the servers listen on. Where the system has several, each domain has its own, so that
    /// a restarted server finds its port still free.
    pub(crate) host: String,
    folder: tempfile::TempDir,
}

impl Domain {
    pub(crate) fn empty() -> Self {
        let own = format!("127.{}.{}.1", 1 + std::process::id() % 250, COUNTER.fetch_add(1, SeqCst) % 250);
        let host = if TcpListener::bind((own.as_str(), 0)).is_ok() { own } else { "127.0.0.1".into() };
        Self {
            authority: None,
            relay: None,
            relays: BTreeMap::new(),
            namespace: None,
            host,
            folder: tempfile::tempdir().unwrap(),
        }
    }

    /// Starts the domain `acme`, whose authority has no built-in relay.
    pub(crate) fn serving(serve_flags: &str) -> Self {
        Self::named("acme", &format!("--no-relay {serve_flags}"))
    }

    pub(crate) fn named(name: &str, serve_flags: &str) -> Self {
        let mut domain = Self::empty();
        domain.admin(&format!("init {name} --listen {}:0", domain.host));
        domain.authority = Some(domain.start("admin", &format!("serve {serve_flags}")));
        domain
    }

    /// Adds a separate relay, the stream `s`, its publisher `alice`, and these subscribers to all of it.
    pub(crate) fn with_stream(self, stream_flags: &str, subscribers: &[&str]) -> Self {
        let mut domain = self;
        if domain.relay.is_none() {
            domain.enrol("relay", "--kind relay");
            domain.relay = Some(domain.start("relay", &format!("relay -v --listen {}:0", domain.host)));
        }
        domain.admin(&format!("stream add s {stream_flags}"));
        for (member, action) in
            [("alice", "publish")].into_iter().chain(subscribers.iter().map(|name| (*name, "subscribe")))
        {
            domain.enrol(member, "");
            domain.admin(&format!("grant {member} {action} s"));
        }
        domain
    }

    /// Adds the stream `s` and its publisher `alice`, on whatever relays there are.
    pub(crate) fn with_publisher(self) -> Self {
        self.admin("stream add s");
        self.enrol("alice", "");
        self.admin("grant alice publish s");
        self
    }

    pub(crate) fn add_relays(&mut self, names: &str) {
        for name in names.split_whitespace() {
            self.enrol(name, "--kind relay");
            self.start_relay(name, &format!("--listen {}:0", self.host));
        }
    }

    pub(crate) fn start_relay(&mut self, name: &str, flags: &str) {
        self.relays.insert(name.into(), self.start(name, &format!("relay -v {flags}")));
    }

    /// Adds links between relays. Each link is written `one-other`.
    pub(crate) fn link(&self, links: &str) {
        links.split_whitespace().for_each(|link| _ = self.admin(&format!("link add {}", link.replace('-', " "))));
    }

    pub(crate) fn invite_peer(&self, peer: &Self, name: &str, flags: &str) {
        let file = self.path(&format!("{}.invite", COUNTER.fetch_add(1, SeqCst)));
        self.admin(&format!("invite {name} --kind peer --out {} {flags}", file.display()));
        peer.admin(&format!("join {}", file.display()));
    }

    /// Starts `acme`, with a separate relay, the stream `s`, its publisher `alice`, and these subscribers.
    pub(crate) fn new(stream_flags: &str, subscribers: &[&str]) -> Self {
        Self::serving("").with_stream(stream_flags, subscribers)
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    /// Sets the clock of a home's processes to an offset such as `+1h`. It needs faketime, and reaches those that are
    /// running only if they started after the first call.
    pub(crate) fn set_clock(&self, home: &str, offset: &str) {
        self.write("clock", format!("{offset}\n"));
        fs::rename(self.path("clock"), self.path(&format!("{home}.clock"))).unwrap();
    }

    /// Starts the authority again, with no built-in relay.
    pub(crate) fn serve_again(&mut self) {
        self.authority = Some(self.start("admin", "serve --no-relay"));
    }

    pub(crate) fn alarms(&self) -> String {
        self.admin("status --json").json()["alarms"].to_string()
    }

    /// Copies a module from `modules/` into the domain's folder, and adds it.
    pub(crate) fn add_shipped(&self, name: &str) {
        self.copy_shipped(name);
        self.admin(&format!("module add {name}.wasm"));
    }

    pub(crate) fn copy_shipped(&self, name: &str) {
        for file in [format!("{name}.wasm"), format!("{name}.toml")] {
            fs::copy(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../modules").join(&file), self.path(&file))
                .unwrap();
        }
    }

    /// Writes a transform that changes nothing, but runs `fault` on data that ends in `!!`.
    pub(crate) fn write_faulty(&self, name: &str, fault: &str) {
        let code = include_str!("../../../sealbus-wasm/tests/faulty.wat").replace("(nop)", fault);
        self.write(&format!("{name}.wasm"), wat::parse_str(code).unwrap());
        self.write(
            &format!("{name}.toml"),
            include_str!("../../../sealbus-wasm/tests/faulty.toml").replace("faulty", name),
        );
    }

    /// The entry for one node in a list that the authority's `status` prints, or null.
    pub(crate) fn status_of(&self, list: &str, name: &str) -> Value {
        let status = self.admin("status --json").json();
        let is_meant = |entry: &&Value| entry["name"] == name && entry["connected"] != false;
        status[list].as_array().unwrap().iter().rfind(is_meant).cloned().unwrap_or_default()
    }

    /// Waits for the entry's field at `pointer` to have that value.
    #[track_caller]
    pub(crate) fn await_status(&self, list: &str, name: &str, pointer: &str, expected: impl Into<Value>) {
        let expected = expected.into();
        eventually(
            || format!("{pointer} to be {expected} in {}", self.status_of(list, name)),
            || self.status_of(list, name).pointer(pointer) == Some(&expected),
        );
    }

    /// Makes a reusable invite, with which every command in the home of that name then joins.
    pub(crate) fn enrol_in_memory(&self, name: &str, flags: &str) {
        self.admin(&format!("invite {name} --reusable --out {name}.reusable {flags}"));
    }

    /// Gives a member one more node, in `home`, and returns its id.
    pub(crate) fn add_node(&self, member: &str, home: &str) -> String {
        self.admin(&format!("invite {member} --node --out {home}.invite"));
        self.run(home, &format!("join {home}.invite"), 0);
        self.node_id(home)
    }

    pub(crate) fn node_id(&self, home: &str) -> String {
        self.run(home, "status --node --json", 0).json()["node"].as_str().unwrap().into()
    }

    pub(crate) fn enrol(&self, name: &str, flags: &str) {
        self.admin(&format!("invite {name} --out {name}.invite {flags}"));
        self.run(name, &format!("join {name}.invite"), 0);
    }

    #[track_caller]
    pub(crate) fn admin(&self, arguments: &str) -> Output {
        self.run("admin", arguments, 0)
    }

    #[track_caller]
    pub(crate) fn run(&self, home: &str, arguments: &str, exit_code: i32) -> Output {
        self.spawn(home, arguments).exits(exit_code)
    }

    #[track_caller]
    pub(crate) fn publish(&self, home: &str, lines: &str) {
        let mut publisher = self.spawn(home, "pub s");
        publisher.feed(lines);
        publisher.exits(0);
    }

    /// Reads all that the log of `s` has for this member.
    #[track_caller]
    pub(crate) fn history(&self, home: &str) -> String {
        self.run(home, "sub s --from start --no-follow", 0).stdout
    }

    /// Starts a command, and waits for its `ready` line.
    #[track_caller]
    pub(crate) fn start(&self, home: &str, arguments: &str) -> Process {
        self.spawn(home, arguments).ready()
    }

    /// Starts `sealbus` in a home. Arguments are split at spaces, except between backticks.
    pub(crate) fn spawn(&self, home: &str, arguments: &str) -> Process {
        let words = arguments.split('`').enumerate().flat_map(|(index, part)| match index % 2 {
            0 => part.split_whitespace().collect(),
            _ => vec![part],
        });
        let entering = self.namespace.iter().flat_map(|namespace| ["ip", "netns", "exec", namespace]);
        let alone = broker_program().filter(|_| arguments.starts_with("broker ") && !arguments.contains("--metrics"));
        let words = words.skip(usize::from(alone.is_some()));
        let program: Vec<&str> = entering.chain([alone.as_deref().unwrap_or(env!("CARGO_BIN_EXE_sealbus"))]).collect();
        let mut command = Command::new(program[0]);
        let (clock, invite) = (self.path(&format!("{home}.clock")), self.path(&format!("{home}.reusable")));
        command.env("SEALBUS_INVITE", if invite.exists() { invite } else { PathBuf::new() });
        if clock.exists() {
            let folders = fs::read_dir("/usr/lib").unwrap().flatten();
            let library =
                folders.map(|folder| folder.path().join("faketime/libfaketimeMT.so.1")).find(|path| path.exists());
            command.env("LD_PRELOAD", library.expect("faketime is installed")).env("FAKETIME_TIMESTAMP_FILE", clock);
            command.env("FAKETIME_NO_CACHE", "1").env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
        }
        self.launch(
            command.args(&program[1..]).env("SEALBUS_HOME", home).args(words),
            format!("{home}: {arguments:.200}"),
        )
    }

    pub(crate) fn launch(&self, command: &mut Command, name: String) -> Process {
        let number = COUNTER.fetch_add(1, SeqCst);
        let (stdout, stderr) = (self.path(&format!("{number}.out")), self.path(&format!("{number}.err")));
        command.current_dir(self.folder.path()).stdin(Stdio::piped());
        let child =
            command.stdout(File::create(&stdout).unwrap()).stderr(File::create(&stderr).unwrap()).spawn().unwrap();
        Process { child, name, stdout, stderr, counted: Mutex::default() }
    }
}

/// What a command printed before it exited.
pub(crate) struct Output {
    pub(crate) stdout: String,
    /// Standard output, where it is not text.
    pub(crate) bytes: Vec<u8>,
    pub(crate) stderr: String,
}

impl Output {
    #[track_caller]
    pub(crate) fn says(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "expected {text:?} in:\n{}", self.stderr);
        self
    }

    pub(crate) fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}

/// A child process, whose output goes to files. Dropping it is `kill -9`.
pub(crate) struct Process {
    child: Child,
    name: String,
    stdout: PathBuf,
    stderr: PathBuf,
    /// How many bytes of standard output `lines` has read, and how many lines they hold.
    counted: Mutex<(u64, u64)>,
}

impl Process {
    #[track_caller]
    pub(crate) fn ready(mut self) -> Self {
        let (name, stderr) = (self.name.clone(), self.stderr.clone());
        let is_ready = || fs::read_to_string(&stderr).unwrap().lines().any(|line| line.starts_with("ready"));
        eventually(|| format!("{name} to be ready"), || !self.is_running() || is_ready());
        assert!(is_ready(), "{name}: {}", self.stderr());
        self
    }

    pub(crate) fn id(&self) -> u32 {
        self.child.id()
    }

    /// The standard error and exit status of a process that has ended, and has not been waited for.
    pub(crate) fn exit_report(&self) -> String {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.id())).unwrap();
        let status = ExitStatus::from_raw(stat.split_whitespace().last().unwrap().parse().unwrap());
        format!("{}\n{} has ended, with {status}", self.stderr(), self.name)
    }

    pub(crate) fn stdout(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stdout).unwrap()).into_owned()
    }

    pub(crate) fn stderr(&self) -> String {
        fs::read_to_string(&self.stderr).unwrap()
    }

    /// The host and port in the process's `metrics` or `console` line.
    pub(crate) fn web_address(&self, line: &str) -> String {
        self.stderr().split_once(&format!("{line}: http://")).unwrap().1.split('/').next().unwrap().into()
    }

    /// How many whole lines the process has printed. Each call reads only what is new.
    pub(crate) fn lines(&self) -> u64 {
        let (bytes, lines) = &mut *self.counted.lock().unwrap();
        let new = self.stdout_from(*bytes);
        *bytes += new.len() as u64;
        *lines += String::from_utf8_lossy(&new).matches('\n').count() as u64;
        *lines
    }

    fn stdout_from(&self, offset: u64) -> Vec<u8> {
        let (mut file, mut bytes) = (File::open(&self.stdout).unwrap(), Vec::new());
        file.seek(SeekFrom::Start(offset)).and_then(|_| file.read_to_end(&mut bytes)).unwrap();
        bytes
    }

    /// Waits until standard output ends with this text.
    #[track_caller]
    pub(crate) fn await_ending(&self, text: &str) {
        let start = || self.stdout.metadata().unwrap().len().saturating_sub(text.len() as u64);
        eventually(|| self.stderr(), || self.stdout_from(start()).ends_with(text.as_bytes()));
    }

    /// Writes to standard input. A closed pipe is ignored, because the command's exit code will show why it closed.
    pub(crate) fn feed(&mut self, input: &str) {
        let _ = self.child.stdin.as_mut().unwrap().write_all(input.as_bytes());
    }

    #[track_caller]
    pub(crate) fn await_lines(&self, count: u64) {
        eventually(
            || format!("{} has {} of {count} lines\n{}", self.name, self.lines(), self.stderr()),
            || self.lines() >= count,
        );
    }

    #[track_caller]
    pub(crate) fn await_words(&self, words: &str) {
        eventually(|| format!("{words:?} in:\n{}", self.stderr()), || self.stderr().contains(words));
    }

    /// Waits for events that were published after this call.
    #[track_caller]
    pub(crate) fn await_progress(&self) {
        self.await_lines(self.lines() + 50);
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Sends `kill -9`, and returns all that the process printed.
    pub(crate) fn kill(mut self) -> String {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
        self.stdout()
    }

    pub(crate) fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub(crate) fn exit_code(mut self) -> i32 {
        self.child.stdin = None;
        eventually(|| "a command to exit".into(), || !self.is_running());
        self.child.wait().unwrap().code().unwrap()
    }

    /// Closes standard input, and waits for the process to exit with this code.
    #[track_caller]
    pub(crate) fn exits(mut self, code: i32) -> Output {
        self.child.stdin = None;
        self.exits_unprompted(code)
    }

    /// Waits for the process to exit with this code, while its standard input stays open.
    #[track_caller]
    pub(crate) fn exits_unprompted(mut self, code: i32) -> Output {
        let (name, stderr) = (self.name.clone(), self.stderr.clone());
        eventually(|| format!("{name} to exit\n{}", fs::read_to_string(&stderr).unwrap()), || !self.is_running());
        assert_eq!(self.child.wait().unwrap().code(), Some(code), "{name}\n{}", self.stderr());
        Output { stdout: self.stdout(), bytes: fs::read(&self.stdout).unwrap(), stderr: self.stderr() }
    }

    #[track_caller]
    pub(crate) fn terminate(self) -> Output {
        self.signal(Signal::TERM);
        self.exits_unprompted(0)
    }

    /// Stops a subscriber once it has printed `total` events, and checks that they are the numbered ones, each once.
    #[track_caller]
    pub(crate) fn assert_got_all(self, total: u64) {
        self.await_lines(total);
        let (printed, expected) = (self.terminate().stdout, numbered(0..total));
        let same = printed.lines().zip(expected.lines()).take_while(|(got, wanted)| got == wanted).count();
        let rest: Vec<_> = printed.lines().skip(same).take(30).collect();
        assert!(printed == expected, "events were lost, repeated or reordered after the first {same}: {rest:?}");
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// A `pub` that is fed numbered events, at a steady rate, until told to stop.
pub(crate) struct Flow {
    pub(crate) publisher: Process,
    should_stop: Arc<AtomicBool>,
    feeder: JoinHandle<u64>,
}

impl Flow {
    pub(crate) fn start(domain: &Domain, home: &str) -> Self {
        Self::at(1000, domain, home)
    }

    pub(crate) fn at(per_second: u64, domain: &Domain, home: &str) -> Self {
        Self::on("s", per_second, domain, home)
    }

    pub(crate) fn on(stream: &str, per_second: u64, domain: &Domain, home: &str) -> Self {
        let (mut publisher, should_stop) =
            (domain.start(home, &format!("pub {stream}")), Arc::new(AtomicBool::new(false)));
        let (mut stdin, stop): (ChildStdin, _) = (publisher.child.stdin.take().unwrap(), should_stop.clone());
        let feeder = thread::spawn(move || {
            // Each write costs a signed and synced batch, so a slow flow writes less often than every 10 ms.
            let (mut sent, step, started) = (0, (per_second / 100).max(5), Instant::now());
            while !stop.load(SeqCst)
                && sent < 2000 * per_second
                && stdin.write_all(numbered(sent..sent + step).as_bytes()).is_ok()
            {
                sent += step;
                thread::sleep(Duration::from_millis(sent * 1000 / per_second).saturating_sub(started.elapsed()));
            }
            sent
        });
        Self { publisher, should_stop, feeder }
    }

    /// Stops the flow. Returns how many events were published, all of them acknowledged.
    #[track_caller]
    pub(crate) fn finish(self) -> u64 {
        self.should_stop.store(true, SeqCst);
        let sent = self.feeder.join().unwrap();
        self.publisher.exits(0).says(&format!("published {sent} events"));
        sent
    }
}

/// A TCP proxy that records what crosses it, and can refuse or stall connections.
pub(crate) struct Tap {
    pub(crate) address: String,
    pub(crate) recorded: Arc<Mutex<Vec<u8>>>,
    /// How many more connections to let through.
    pub(crate) allowance: Arc<AtomicU32>,
    target: Arc<Mutex<String>>,
    /// How many times `stall` has been called.
    stalls: Arc<AtomicU32>,
}

impl Tap {
    pub(crate) fn new(host: &str) -> Self {
        let listener = TcpListener::bind((host, 0)).unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let (recorded, target, stalls) = Default::default();
        let tap = Self { address, recorded, allowance: Arc::new(u32::MAX.into()), target, stalls };
        let stalls = tap.stalls.clone();
        let (recorded, allowance, target) = (tap.recorded.clone(), tap.allowance.clone(), tap.target.clone());
        thread::spawn(move || {
            let allowed = listener
                .incoming()
                .flatten()
                .filter(|_| allowance.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1)).is_ok());
            for near in allowed {
                let Ok(far) = TcpStream::connect(target.lock().unwrap().as_str()) else { continue };
                for (from, to) in [(near.try_clone().unwrap(), far.try_clone().unwrap()), (far, near)] {
                    let (recorded, before, stalls) = (recorded.clone(), stalls.load(SeqCst), stalls.clone());
                    thread::spawn(move || copy(from, to, &recorded, || stalls.load(SeqCst) > before));
                }
            }
        });
        tap
    }

    /// Forwards new connections to the address in the server's `ready` line.
    pub(crate) fn point_at(&self, server: &Process) {
        self.forward_to(&listening_address(server));
    }

    /// Has the connections that are open now pass nothing more, and stay open.
    pub(crate) fn stall(&self) {
        self.stalls.fetch_add(1, SeqCst);
    }

    pub(crate) fn forward_to(&self, address: &str) {
        *self.target.lock().unwrap() = address.into();
    }
}

pub(crate) fn listening_address(server: &Process) -> String {
    server.stderr().lines().find_map(|line| Some(line.split_once("listening on ")?.1.to_owned())).unwrap()
}

fn copy(
    mut from: TcpStream,
    mut to: TcpStream,
    recorded: &Mutex<Vec<u8>>,
    is_stalled: impl Fn() -> bool,
) -> io::Result<()> {
    let mut buffer = [0; 16 << 10];
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        recorded.lock().unwrap().extend_from_slice(&buffer[..length]);
        if !is_stalled() {
            to.write_all(&buffer[..length])?;
        }
    }
    to.shutdown(Shutdown::Both)
}
