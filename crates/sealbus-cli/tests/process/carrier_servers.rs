//! Real NATS and Mosquitto servers, and another tenant of theirs.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::sync::{Arc, Mutex};

use sealbus_sim::servers::free_port;
use serde_json::{Value, json};

use crate::harness::{Domain, Process, eventually};

pub(crate) const JETSTREAM: &str = "jetstream { store_dir: store }";

/// A NATS or Mosquitto server on loopback.
pub(crate) struct Server {
    pub(crate) process: Option<Process>,
    pub(crate) address: String,
    is_nats: bool,
    /// The server's folder and loopback address. No authority runs in this domain.
    pub(crate) folder: Domain,
}

impl Server {
    pub(crate) fn nats(settings: &str) -> Self {
        Self::configured(true, |_| settings.into()).started()
    }

    pub(crate) fn mosquitto(settings: &str) -> Self {
        Self::configured(false, |_| settings.into()).started()
    }

    /// Writes a server's configuration, without starting it. `settings` can first put files into the server's folder.
    pub(crate) fn configured(is_nats: bool, settings: impl FnOnce(&Domain) -> String) -> Self {
        let folder = Domain::empty();
        let (host, port, settings) = (&folder.host, free_port(&folder.host), settings(&folder));
        let listen = match is_nats {
            true => format!("listen: \"{host}:{port}\""),
            false => format!("user root\nallow_anonymous true\nlistener {port} {host}"),
        };
        folder.write("server.conf", format!("{listen}\n{settings}\n"));
        Self { process: None, address: format!("{host}:{port}"), is_nats, folder }
    }

    pub(crate) fn started(mut self) -> Self {
        let (program, ready) =
            if self.is_nats { ("nats-server", "Server is ready") } else { ("mosquitto", " running") };
        let process = self.folder.launch(Command::new(program).args(["-c", "server.conf"]), program.into());
        process.await_words(ready);
        self.process = Some(process);
        self
    }

    /// Stops the server as its service manager would.
    pub(crate) fn stop(&mut self) {
        let process = self.process.take().unwrap();
        process.signal(rustix::process::Signal::TERM);
        process.exit_code();
    }

    pub(crate) fn url(&self) -> String {
        format!("{}://{}", if self.is_nats { "nats" } else { "mqtt" }, self.address)
    }
}

/// Whether the nats-server on the path is 2.10 or later, and so has `handshake_first` and streams' metadata.
pub(crate) fn is_nats_recent() -> bool {
    let version = Command::new("nats-server").arg("--version").output().unwrap().stdout;
    String::from_utf8(version).unwrap().split('.').nth(1).unwrap().parse::<u32>().unwrap() >= 10
}

/// Runs `openssl` in the folder.
pub(crate) fn openssl(folder: &Domain, arguments: &str) {
    folder.launch(Command::new("openssl").args(arguments.split(' ')), "openssl".into()).exits(0);
}

/// Writes `ca.pem`, and under it `cert.pem` and `key.pem` for the domain's loopback address.
pub(crate) fn write_certificates(folder: &Domain) {
    let new = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
    let leaf = format!("-addext basicConstraints=CA:FALSE -addext subjectAltName=IP:{}", folder.host);
    for rest in [
        "-subj /CN=ca -keyout ca.key -out ca.pem".to_owned(),
        format!("-subj /CN=leaf -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key {leaf}"),
    ] {
        openssl(folder, &format!("{new} {rest}"));
    }
}

/// The messages that a tenant has received, each as its topic and payload.
type Messages = Vec<(String, Vec<u8>)>;

/// Another client of the carrier, which receives every message and can publish on any topic.
pub(crate) enum Tenant<'a> {
    Nats(Arc<Mutex<TcpStream>>, Arc<Mutex<Messages>>),
    Mqtt(&'a Server, Process),
}

impl<'a> Tenant<'a> {
    /// Logs in to NATS as a user whose password is its name, and subscribes. The server's errors arrive as messages
    /// on `-ERR`.
    pub(crate) fn as_user(server: &Server, user: &str, subject: &str) -> Self {
        let mut stream = TcpStream::connect(&server.address).unwrap();
        let login = json!({ "verbose": false, "user": user, "pass": user });
        stream.write_all(format!("CONNECT {login}\r\nSUB {subject} 1\r\n").as_bytes()).unwrap();
        let (reader, writer, received) = (stream.try_clone().unwrap(), Arc::new(Mutex::new(stream)), Arc::default());
        let ends = (writer.clone(), Arc::clone(&received));
        std::thread::spawn(move || listen(reader, &ends.0, &ends.1));
        Self::Nats(writer, received)
    }

    pub(crate) fn of(server: &'a Server) -> Self {
        let tenant = if server.is_nats {
            Self::as_user(server, "", ">")
        } else {
            Self::Mqtt(server, mosquitto(server, "mosquitto_sub", &["-t", "#", "-F", "%t %x"]))
        };
        eventually(
            || "the tenant to hear itself".into(),
            || {
                tenant.send("hello", b"1");
                !tenant.received().is_empty()
            },
        );
        tenant
    }

    pub(crate) fn received(&self) -> Messages {
        match self {
            Self::Nats(_, received) => received.lock().unwrap().clone(),
            Self::Mqtt(_, process) => {
                let message = |line: &str| {
                    let (topic, payload) = line.strip_suffix('\n')?.split_once(' ')?;
                    Some((topic.to_owned(), hex::decode(payload).ok()?))
                };
                process.stdout().split_inclusive('\n').filter_map(message).collect()
            }
        }
    }

    /// Publishes a message. On NATS, `topic` may be followed by a space and a subject for the reply.
    pub(crate) fn send(&self, topic: &str, payload: &[u8]) {
        match self {
            Self::Nats(stream, _) => {
                let head = format!("PUB {topic} {}\r\n", payload.len());
                stream.lock().unwrap().write_all(&[head.as_bytes(), payload, b"\r\n"].concat()).unwrap();
            }
            Self::Mqtt(server, _) => {
                server.folder.write("payload", payload);
                mosquitto(server, "mosquitto_pub", &["-t", topic, "-f", "payload"]).exits(0);
            }
        }
    }

    pub(crate) fn api(&self, subject: &str, request: &str) -> Value {
        self.ask(&format!("$JS.API.{subject}"), request)
    }

    /// Asks JetStream until it answers with no error.
    pub(crate) fn ask(&self, subject: &str, request: &str) -> Value {
        let (reply, mut answer) = (format!("reply.{}", self.received().len()), None);
        let find = || {
            let answers = self.received().into_iter().filter(|(topic, _)| *topic == reply);
            answers
                .filter_map(|(_, body)| serde_json::from_slice::<Value>(&body).ok())
                .find(|one| one["error"].is_null())
        };
        eventually(
            || format!("an answer to {subject}"),
            || {
                self.send(&format!("{subject} {reply}"), request.as_bytes());
                std::thread::sleep(std::time::Duration::from_millis(100));
                answer = find();
                answer.is_some()
            },
        );
        answer.unwrap()
    }

    /// The name of the one stream that JetStream has.
    pub(crate) fn log_name(&self) -> String {
        self.api("STREAM.NAMES", "{}")["streams"][0].as_str().unwrap().to_owned()
    }
}

pub(crate) fn mosquitto(server: &Server, program: &str, arguments: &[&str]) -> Process {
    let (host, port) = server.address.split_once(':').unwrap();
    server
        .folder
        .launch(Command::new(program).args(["-h", host, "-p", port, "-q", "1"]).args(arguments), program.into())
}

fn listen(stream: TcpStream, writer: &Mutex<TcpStream>, received: &Mutex<Messages>) -> Option<()> {
    let (mut reader, mut line) = (BufReader::new(stream), String::new());
    while reader.read_line(&mut line).ok()? > 0 {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["PING"] => writer.lock().unwrap().write_all(b"PONG\r\n").ok()?,
            ["-ERR", ..] => received.lock().unwrap().push(("-ERR".into(), line.clone().into())),
            ["MSG", subject, .., length] => {
                let mut payload = vec![0; length.parse().ok()?];
                reader.read_exact(&mut payload).ok()?;
                received.lock().unwrap().push((subject.to_owned(), payload));
            }
            _ => {}
        }
        line.clear();
    }
    None
}
