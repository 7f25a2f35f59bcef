//! Limits, exceeded while every process is held to 1 GiB. Each refusal prints how long it took, and with
//! `SEALBUS_TIMED` set must take under a second.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Resource, Rlimit, prlimit};
use sealbus::{Client, Event};
use sealbus_authority::GrantRequest;
use sealbus_crypto::stack::Modules;
use sealbus_model::{Action, Principal};
use sealbus_net::data::{self, Reader, Writer};
use sealbus_net::tls::Credentials;
use sealbus_net::{Clock, noise};
use sealbus_node::Home;
use sealbus_proto::wire;
use sealbus_proto::wire::data::{
    Intent, MAX_FRAME_BYTES, MAX_REQUEST_BYTES, RelayError, RelayFrame, Request, Signal, SubscribeRequest,
};
use sealbus_proto::wire::management::{FromAuthority, MAX_MESSAGE_BYTES, Purpose, ToAuthority};
use sealbus_server::authority::Authority;
use tokio::runtime::Runtime;

use crate::harness::{Domain, Flow, Process, eventually, listening_address};

const PACKET_TOO_LARGE: u8 = 0x95;

fn set_limit(process: &Process, resource: Resource, limit: u64) {
    prlimit(Pid::from_raw(process.id() as i32), resource, Rlimit { current: Some(limit), maximum: Some(limit) })
        .unwrap();
}

fn cap(process: Process) -> Process {
    set_limit(&process, Resource::Data, 1 << 30);
    process
}

/// Caps the memory of the domain's servers, and lets this process open the many connections that the tests need.
fn cap_servers(mut domain: Domain) -> Domain {
    sealbus_net::sys::raise_open_file_limit();
    (domain.authority, domain.relay) = (domain.authority.take().map(cap), domain.relay.take().map(cap));
    domain
}

/// A domain with a running stream, which no refusal may disturb.
struct BusyDomain {
    subscriber: Process,
    flow: Flow,
    domain: Domain,
    runtime: Runtime,
}

impl BusyDomain {
    fn start() -> Self {
        Self::on(cap_servers(Domain::new("", &["bob", "eve"])), Runtime::new().unwrap())
    }

    fn on(domain: Domain, runtime: Runtime) -> Self {
        domain.admin("grant eve publish s");
        let subscriber = cap(domain.start("bob", "sub s"));
        Self { subscriber, flow: Flow::at(200, &domain, "alice"), domain, runtime }
    }

    fn refuses<T>(&self, what: &str, exceed: impl FnOnce() -> T) -> T {
        let started = Instant::now();
        let (outcome, took) = (exceed(), started.elapsed());
        println!("{what}: {took:.1?}");
        assert!(took < Duration::from_secs(1) || std::env::var_os("SEALBUS_TIMED").is_none(), "{what}");
        self.subscriber.await_progress();
        outcome
    }

    fn refuses_command(&self, what: &str, home: &str, arguments: &str, input: &str, words: &str) {
        self.refuses(what, || {
            let mut command = cap(self.domain.spawn(home, arguments));
            command.feed(input);
            command.exits(2).says(words)
        });
    }

    /// Connects to the relay as `eve`.
    async fn connect(&self) -> std::io::Result<(Reader, Writer)> {
        let [eve, relay] = ["eve", "relay"].map(|name| Home::new(self.domain.path(name)));
        let stream = sealbus_net::socket::connect(&[listening_address(self.domain.relay.as_ref().unwrap())]).await?;
        let (identity, lease) = (eve.identity().unwrap(), eve.lease().unwrap().unwrap());
        let clock = Arc::new(Clock::default());
        let credentials = Credentials::of_node(&identity, &lease.snapshot.config, &clock);
        credentials.connect(stream, relay.identity().unwrap().id).await.map(data::split)
    }

    fn request(&self, intent: Intent) -> Request {
        let lease = Home::new(self.domain.path("bob")).lease().unwrap().unwrap();
        Request::Stream { stream: lease.snapshot.config.streams[0].stream.id, intent }
    }

    /// Sends these frames to the relay, and returns its refusal. `None` if it only hangs up.
    fn refusal_of(&self, frames: &[Vec<u8>]) -> Option<RelayError> {
        self.runtime.block_on(async {
            let (mut reader, mut writer) = self.connect().await.unwrap();
            for frame in frames {
                let _ = writer.send(frame).await;
            }
            loop {
                match data::receive(&mut reader).await.ok()? {
                    RelayFrame::Signal(Signal::Refused(refusal)) => return Some(refusal),
                    frame => assert!(matches!(frame, RelayFrame::Signal(Signal::Publishing) | RelayFrame::Policy(_))),
                }
            }
        })
    }

    /// Sends the authority a message past the size limit. It is well formed, so only its size can end the link.
    async fn send_too_much_to_the_authority(&self) -> (noise::Reader, noise::Writer) {
        let eve = Home::new(self.domain.path("eve"));
        let (identity, pad) = (eve.identity().unwrap(), eve.pad().unwrap());
        let module = Modules::default().transform(&pad.module).unwrap();
        let (reader, mut writer) =
            noise::dial(&identity.authority, Purpose::Link, identity.id, &pad, &*module).await.unwrap();
        let _ = writer.send(&ToAuthority::Listening { address: Some("x".repeat(4 << 20)) }).await;
        (reader, writer)
    }

    fn finish(self) {
        self.domain.run("eve", "sub s --count 1", 0);
        self.subscriber.assert_got_all(self.flow.finish());
    }
}

fn is_closed(mut stream: &TcpStream) -> bool {
    stream.set_nonblocking(true).unwrap();
    !stream.read(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}

#[test]
fn sizes_nesting_rates_and_views_past_their_limits_are_refused() {
    let busy = BusyDomain::start();
    let long = |bytes: usize| "x".repeat(bytes);
    let nested =
        |open: &str, inner: &str, close: &str, depth| [&open.repeat(depth), inner, &close.repeat(depth)].concat();
    for (what, arguments, input, words) in [
        ("event", "pub s --format lines".into(), long((1 << 20) + 1), "1 MiB"),
        ("JSON nesting", "pub s".into(), nested("{\"a\":", "1", "}", 65), "64"),
        ("deep JSON nesting", "pub s".into(), nested("{\"a\":", "1", "}", 100_000), "64"),
        ("topic", format!("pub s --topic {}", long(1025)), "{}".into(), "1024"),
        ("filter", format!("sub s --where `a = '{}'`", long(8192)), String::new(), "8 KiB"),
        ("filter nesting", format!("sub s --where {}", nested("(", "a", ")", 4000)), String::new(), "nest"),
        ("pattern", format!("sub s --where `a LIKE '{}'`", long(257)), String::new(), "256"),
        ("paths", "sub s --paths 9".into(), String::new(), "1..=8"),
        ("CSV row", "pub s --format csv".into(), format!("a\n{}\n", long((1 << 20) + 1)), "1 MiB"),
    ] {
        busy.refuses_command(what, "eve", &arguments, &input, words);
    }
    for (file, bytes) in [("large.wasm", (1 << 20) + 1), ("large.creds", (32 << 10) + 1)] {
        busy.domain.write(file, long(bytes));
    }
    busy.domain.admin("stream add mesh --mode mesh --index a --index b");
    busy.domain.enrol("other", "--kind relay");
    let alternatives = (0..17).map(|at| format!("(a = '{at}' AND b = '{at}')")).collect::<Vec<_>>().join(" OR ");
    let servers = (0..17).map(|port| format!("127.0.0.1:{}", port + 1)).collect::<Vec<_>>().join(",");
    for (what, arguments, words) in [
        ("module", "module add large.wasm".into(), "too large"),
        ("parameters", format!("stream set s --stack pad:to={}", long(1025)), "1024"),
        ("overlap", "root rotate --overlap 367d".into(), "366d"),
        ("link latency", "link add relay other --latency 61s".into(), "60s"),
        ("bandwidth", "stream set s --bandwidth 999bit".into(), "1kbit"),
        ("shape", "stream add b --mode broker --shape 257KiB@1Hz".into(), "256KiB"),
        ("attestation period", "attest period 8d".into(), "7d"),
        ("epoch", "stream set mesh --epoch 8d".into(), "7d"),
        ("routing depth", "stream set mesh --routing-depth 9".into(), "8"),
        ("cells", "stream set mesh --index a=0..16777217/1".into(), "cells"),
        ("prefix", "stream set mesh --index a=prefix:33".into(), "32"),
        ("alternatives", format!("grant bob subscribe mesh --where `{alternatives}`"), "16"),
        ("credentials", "stream add c --via nats://127.0.0.1:1 --via-credentials large.creds".into(), "32KiB"),
        ("carrier's message", "stream add c --via nats://127.0.0.1:1 --via-limit 3MiB".into(), "2MiB"),
        ("replicas", "stream add c --via nats://127.0.0.1:1 --replicas 6".into(), "5"),
        ("name", format!("stream add {}", long(64)), "63"),
        ("field list", format!("grant bob subscribe s --fields {}", long(8193)), "8 KiB"),
        ("rate", "stream set s --rate 1000001".into(), "1000000"),
        ("lease", "stream set s --lease 367d".into(), "366d"),
        ("stack", format!("stream set s --stack {}", ["pad"; 11].join(",")), "10"),
        ("pad", "invite x --out x --pad 2MiB".into(), "1MiB"),
        (
            "index",
            format!(
                "stream add m --mode mesh{}",
                ('a'..='i').map(|name| format!(" --index {name}")).collect::<String>()
            ),
            "8",
        ),
    ] {
        busy.refuses_command(what, "admin", &arguments, "", words);
    }
    busy.refuses("carrier's servers", || {
        busy.domain.run("admin", &format!("stream add c --via nats://{servers}"), 4).says("16")
    });
    busy.refuses("filters", || {
        busy.runtime.block_on(async {
            let client = Client::open(busy.domain.path("eve")).await.unwrap();
            let mut subscription = client.subscribe("s", Default::default()).await.unwrap();
            subscription.set_filters((0..1025).map(|_| "n = 1".parse().unwrap())).await.unwrap_err()
        })
    });
    busy.refuses("metadata", || {
        let mut entries = 0..257;
        entries
            .try_fold(Event::opaque("").unwrap(), |event, key| event.with_metadata(&key.to_string(), ""))
            .unwrap_err()
    });

    busy.domain.admin("stream add t");
    busy.runtime.block_on(async {
        let authority = Authority::open(&Home::new(busy.domain.path("admin"))).await.unwrap();
        let grant = |number| GrantRequest {
            who: Principal::parse_in(&format!("role:r{number}"), &"acme".parse().unwrap()).unwrap(),
            action: Action::Subscribe,
            stream: "t@acme".parse().unwrap(),
            scope: sealbus_sim::scope(&format!("n = {number}"), ""),
            until: None,
            history: false,
            pin: None,
            replace: false,
        };
        authority
            .change(|draft| (1..4096).try_for_each(|number| draft.grant(grant(number)).map(drop)))
            .await
            .unwrap()
            .unwrap();
    });
    busy.refuses_command("views", "admin", "grant bob subscribe t --where n=0", "", "4096");
    busy.finish();
}

#[test]
fn files_lists_and_policies_past_their_limits_are_refused() {
    let busy = BusyDomain::start();
    let names = |count: usize| (0..count).map(|number| format!("m{number}\n")).collect::<String>();
    for (file, content) in [
        ("large", "#".repeat((16 << 20) + 1)),
        ("event.jsonl", "{}".into()),
        ("relays", names(9).replace('m', "r")),
        ("readers", names(64)),
        ("many", names(1025)),
    ] {
        busy.domain.write(file, content);
    }
    for command in [
        "invite --from relays --kind relay --out invites",
        "stream add b --mode broker",
        "stream add m --mode mesh --index a=0..4096/1 --index b=0..4096/1 --index c=0..4096/1",
        "stream add p --stack pairwise-mac",
        "grant role:readers subscribe p",
    ] {
        busy.domain.admin(command);
    }
    let ranges = ["a", "b", "c"].map(|name| format!("{name} >= 1 AND {name} < 4095")).join(" AND ");
    let everywhere: String = (0..9).map(|number| format!(" --at r{number}")).collect();
    for (what, arguments, words) in [
        ("policy file", "apply large".into(), "16MiB"),
        ("evidence", "attest verify large large".into(), "1 MiB"),
        ("attachments", format!("attach bob{everywhere}"), "8 relays"),
        ("authenticators", "stream set s --stack ed25519,ml-dsa-65,ed25519-ml-dsa-65,pairwise-mac".into(), "3 may"),
        ("pads of a list", "invite --from many --out more --pad 1MiB".into(), "1024 names"),
        ("shares", format!("preview admin b event.jsonl --share role:a@b={}", "x".repeat(2049)), "2 KiB"),
        ("combinations", format!("grant bob subscribe m --where `{ranges}`"), "4096"),
        ("readers", "invite --from readers --out more --role readers".into(), "64 readers"),
    ] {
        busy.refuses_command(what, "admin", &arguments, "", words);
    }
    busy.finish();
}

#[test]
fn frames_past_their_limits_cost_only_their_own_connection() {
    let busy = BusyDomain::start();
    assert_eq!(busy.refuses("request", || busy.refusal_of(&[vec![0; MAX_REQUEST_BYTES + 1]])), None);
    let malformed = Some(RelayError::Malformed);
    let mut nested = b"\xa1\x66Stream\xa1\x61x".to_vec();
    nested.resize(MAX_REQUEST_BYTES, 0x81);
    assert_eq!(busy.refuses("CBOR nesting", || busy.refusal_of(&[nested])), malformed);
    let endless = b"\xa1\x66Stream\xa1\x61x\x5b\x7f\xff\xff\xff\xff\xff\xff\xff".to_vec();
    assert_eq!(busy.refuses("CBOR length", || busy.refusal_of(&[endless])), malformed);
    let frames = [wire::encode(&busy.request(Intent::Publish)), vec![0; MAX_FRAME_BYTES + 1]];
    assert_eq!(busy.refuses("batch", || busy.refusal_of(&frames)), None);
    let (mut reader, _writer) = busy.runtime.block_on(busy.send_too_much_to_the_authority());
    let closed = async { while reader.read::<FromAuthority>(MAX_MESSAGE_BYTES).await.is_ok() {} };
    let in_time = async { tokio::time::timeout(Duration::from_secs(30), closed).await };
    busy.refuses("management message", || busy.runtime.block_on(in_time).unwrap());
    busy.finish();
}

#[test]
fn a_gateway_and_the_metrics_port_close_on_a_request_past_its_limit() {
    let busy = BusyDomain::start();
    let gateway = cap(busy.domain.start("eve", "gateway mqtt s --listen 127.0.0.1:0 --metrics 127.0.0.1:0"));
    let connect = b"\x10\x0e\0\x04MQTT\x05\x02\0\0\0\0\x01a";
    for (what, address, request) in [
        ("CONNECT", listening_address(&gateway), b"\x10\x81\x80\x08\0\x04MQTT\x05\x02\0\0".to_vec()),
        ("MQTT packet", listening_address(&gateway), [&connect[..], b"\x30\xff\xff\xff\x7f"].concat()),
        ("HTTP request", gateway.web_address("metrics"), [&b"GET /"[..], &[b'x'; 16 << 10]].concat()),
    ] {
        busy.refuses(what, || {
            let mut stream = TcpStream::connect(address).unwrap();
            let _ = stream.write_all(&request);
            let mut reply = Vec::new();
            let _ = stream.read_to_end(&mut reply);
            assert!(what == "HTTP request" || reply.contains(&PACKET_TOO_LARGE), "{what}: {reply:?}");
        });
    }
    gateway.terminate();
    busy.finish();
}

#[test]
fn connections_that_never_authenticate_are_closed_while_the_stream_goes_on() {
    let busy = BusyDomain::start();
    for server in [&busy.domain.authority, &busy.domain.relay] {
        let address = listening_address(server.as_ref().unwrap());
        let dial = |first: &[u8]| TcpStream::connect(&address).inspect(|mut new| _ = new.write_all(first)).unwrap();
        for (what, limit, first) in [("silent connections", 2048, &[][..]), ("handshakes", 512, &[0x16])] {
            let held: Vec<TcpStream> = (0..limit + 50).map(|_| dial(first)).collect();
            busy.refuses(what, || {
                eventually(|| what.into(), || held.iter().filter(|one| is_closed(one)).count() >= 50)
            });
            busy.domain.run("eve", "sub s --count 1", 0);
            eventually(|| "idle connections to be closed".into(), || held.iter().all(is_closed));
        }
    }
    busy.finish();
}

#[test]
fn connections_leave_a_server_the_descriptors_that_its_log_needs() {
    let busy = BusyDomain::start();
    set_limit(busy.domain.relay.as_ref().unwrap(), Resource::Nofile, 200);
    let request = busy.request(Intent::Subscribe(SubscribeRequest {
        follow: true,
        ..SubscribeRequest::since(sealbus_net::system_time())
    }));
    let subscribe = || {
        busy.runtime.block_on(async {
            let (reader, writer) = busy.connect().await?;
            data::request(reader, writer, &request).await
        })
    };
    let held: Vec<_> = std::iter::repeat_with(subscribe).take(200).map_while(Result::ok).collect();
    assert!((140..150).contains(&held.len()), "{}", held.len());
    assert_ne!(busy.refuses("connections", subscribe).err().unwrap().kind(), ErrorKind::TimedOut);
    drop(held);
    busy.finish();
}

#[test]
fn a_broker_refuses_a_members_subscription_past_the_limit() {
    let (domain, runtime) = (cap_servers(Domain::brokered("", &["bob", "eve"])), Runtime::new().unwrap());
    let client = runtime.block_on(Client::open(domain.path("eve"))).unwrap();
    let subscribe = |runtime: &Runtime| runtime.block_on(client.subscribe("s", Default::default()));
    // Events start to flow only once these are open, because each is sent every event.
    let held: Vec<_> = (0..256).map(|_| subscribe(&runtime).unwrap()).collect();
    let busy = BusyDomain::on(domain, runtime);
    assert!(busy.refuses("subscriptions", || subscribe(&busy.runtime)).err().unwrap().to_string().contains("256"));
    busy.runtime.block_on(async { drop((held, client)) });
    busy.finish();
}
