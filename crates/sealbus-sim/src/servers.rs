//! A real PostgreSQL server in a temporary folder, for tests and the benchmark.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

pub const POSTGRES_PASSWORD: &str = "database-password";

/// A running PostgreSQL server, which stops when this is dropped.
pub struct Postgres {
    host: String,
    port: u16,
    /// The user id to run it as when the tests run as root, which PostgreSQL refuses.
    user: Option<u32>,
    folder: tempfile::TempDir,
}

impl Postgres {
    fn empty(host: &str) -> Self {
        let user = (id(&[]) == 0).then(|| id(&["nobody"]));
        let this =
            Self { host: host.into(), port: free_port(host), user, folder: tempfile::tempdir().expect("a folder") };
        chown(this.folder.path(), user, None).expect("it is ours");
        this
    }

    pub fn start(host: &str) -> Self {
        let this = Self::empty(host);
        this.write("password", POSTGRES_PASSWORD.as_bytes());
        this.run(
            "initdb",
            &["-D", "data", "-U", "sealbus", "-A", "scram-sha-256", "--pwfile", "password", "--no-sync"],
        );
        this.resume("");
        this
    }

    /// Starts a standby of this server, which it waits for at each commit.
    pub fn standby(&self) -> Self {
        let standby = Self::empty(&self.host);
        standby.run("pg_basebackup", &["-D", "data", "-R", "-c", "fast", "--no-sync", "-d", &self.url()]);
        standby.resume("");
        self.sql("ALTER SYSTEM SET synchronous_standby_names = '*'");
        self.sql("SELECT pg_reload_conf()");
        standby
    }

    pub fn promote(&self) {
        self.run("pg_ctl", &["-D", "data", "promote"]);
    }

    /// Sends a signal, such as `STOP`, to each of the server's processes.
    pub fn signal(&self, name: &str) {
        // The first process gets it first, so that it starts no other meanwhile.
        for count in [1, usize::MAX] {
            let ids = Vec::from_iter(self.process_ids().iter().take(count).map(u32::to_string)).join(" ");
            Command::new("sh").args(["-c", &format!("kill -s {name} {ids}")]).output().expect("`sh` is everywhere");
        }
    }

    /// The ids of the server's processes, beginning with the one that starts the others.
    pub fn process_ids(&self) -> Vec<u32> {
        let text = fs::read_to_string(self.folder.path().join("data/postmaster.pid")).unwrap_or_default();
        let Some(first) = text.lines().next() else { return Vec::new() };
        let others = fs::read_to_string(format!("/proc/{first}/task/{first}/children")).unwrap_or_default();
        [first].into_iter().chain(others.split_whitespace()).filter_map(|id| id.parse().ok()).collect()
    }

    fn address(&self) -> String {
        format!("{}:{}", self.host, self.port)
    }

    /// `psql`, which reads statements from its standard input.
    pub fn psql(&self, url: &str) -> Command {
        let mut command = self.command("psql");
        command.args(["-XAt", "-v", "ON_ERROR_STOP=1", url]);
        command
    }

    /// The server's URL without the password.
    pub fn bare_url(&self) -> String {
        format!("postgres://sealbus@{}/postgres", self.address())
    }

    pub fn url(&self) -> String {
        self.bare_url().replace('@', &format!(":{POSTGRES_PASSWORD}@"))
    }

    /// The URL with a second server after this one.
    pub fn url_with(&self, other: &Self) -> String {
        self.url().replace(&self.address(), &format!("{},{}", self.address(), other.address()))
    }

    pub fn sql(&self, statement: &str) -> String {
        self.run("psql", &["-XAt", "-c", statement, &self.url()]).trim().to_owned()
    }

    /// Writes a file that only the server can read, and returns its path.
    pub fn write(&self, name: &str, content: &[u8]) -> PathBuf {
        let path = self.folder.path().join(name);
        fs::write(&path, content).expect("the folder is ours");
        fs::set_permissions(&path, std::os::unix::fs::PermissionsExt::from_mode(0o600)).expect("the file is ours");
        chown(&path, self.user, None).expect("the file is ours");
        path
    }

    /// Stops the server abruptly, as a crash would.
    pub fn halt(&self) {
        let _ = self.command("pg_ctl").args(["-D", "data", "-m", "immediate", "stop"]).output();
    }

    /// Starts the stopped server, with these extra flags.
    pub fn resume(&self, flags: &str) {
        let options = format!("-h {} -p {} -c unix_socket_directories= {flags}", self.host, self.port);
        self.run("pg_ctl", &["-D", "data", "-l", "log", "-o", &options, "start"]);
    }

    fn command(&self, program: &str) -> Command {
        // Debian keeps the server's programs off the path.
        let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
        let installed =
            versions.map(|version| version.path().join("bin").join(program)).filter(|path| path.exists()).max();
        let mut command = Command::new(installed.as_deref().unwrap_or(Path::new(program)));
        command.current_dir(self.folder.path()).env("LC_ALL", "C").env("HOME", self.folder.path());
        self.user.into_iter().for_each(|user| _ = command.uid(user));
        command
    }

    fn run(&self, program: &str, arguments: &[&str]) -> String {
        let output = self.command(program).args(arguments).output().expect("PostgreSQL is installed");
        let log = fs::read_to_string(self.folder.path().join("log")).unwrap_or_default();
        assert!(output.status.success(), "{program}: {}{log}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8_lossy(&output.stdout).into_owned()
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.signal("CONT");
        self.halt();
    }
}

pub fn free_port(host: &str) -> u16 {
    TcpListener::bind((host, 0)).and_then(|listener| listener.local_addr()).expect("loopback has ports").port()
}

/// Returns the id of the named user, or of the current one if there is no name.
fn id(name: &[&str]) -> u32 {
    let output = Command::new("id").arg("-u").args(name).output().expect("`id` is everywhere");
    String::from_utf8_lossy(&output.stdout).trim().parse().expect("it prints a number")
}
