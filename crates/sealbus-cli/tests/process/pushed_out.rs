//! Clients whose first handshakes a server closes, as a busy one does.

use std::io::{self, Read};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::thread;

use sealbus_node::{Agent, Home};
use sealbus_proto::wire::data::{Intent, Request, Signal};

use crate::harness::{Domain, listening_address};

/// How much a server says on a connection that is cut: all of an authority's handshake, and the start of a relay's.
const BYTES_BEFORE_CUT: u64 = 49;

/// Starts a proxy, and returns how many more connections it is to cut.
fn proxy(listener: TcpListener, target: String) -> Arc<AtomicU32> {
    let to_cut = Arc::new(AtomicU32::new(0));
    let left = to_cut.clone();
    thread::spawn(move || {
        for near in listener.incoming().flatten() {
            let Ok(far) = TcpStream::connect(&target) else { return };
            let is_cut = left.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1)).is_ok();
            let down = (far.try_clone().unwrap(), near.try_clone().unwrap(), BYTES_BEFORE_CUT);
            for (from, mut to, limit) in [(near, far, u64::MAX), down] {
                let mut from = from.take(if is_cut { limit } else { u64::MAX });
                thread::spawn(move || io::copy(&mut from, &mut to).and_then(|_| to.shutdown(Shutdown::Both)));
            }
        }
    });
    to_cut
}

#[test]
fn a_join_a_management_link_and_a_request_to_a_relay_are_tried_again() {
    let mut domain = Domain::empty();
    let ports = [(); 2].map(|()| TcpListener::bind((domain.host.as_str(), 0)).unwrap());
    let [to_authority, to_relay] = ports.each_ref().map(|port| port.local_addr().unwrap());
    let [authority_port, relay_port] = ports;
    domain.admin(&format!("init acme --listen {}:0 --advertise {to_authority}", domain.host));
    let authority = domain.start("admin", "serve --no-relay");
    let authority_cuts = proxy(authority_port, listening_address(&authority));
    authority_cuts.store(2, SeqCst);
    domain.enrol("relay", "--kind relay");
    assert_eq!(authority_cuts.load(SeqCst), 0);

    let relay = domain.start("relay", &format!("relay --listen {}:0 --advertise {to_relay}", domain.host));
    let relay_cuts = proxy(relay_port, listening_address(&relay));
    domain.relay = Some(relay);
    let domain = domain.with_stream("", &["bob"]);
    [&authority_cuts, &relay_cuts].iter().for_each(|cuts| cuts.store(2, SeqCst));
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        // The snapshot in the home is from before the grant, so only the authority can tell of the stream.
        let patience = std::time::Duration::from_secs(60);
        let agent = Agent::start_with_timeout(Home::new(domain.path("bob")), patience).await.unwrap();
        let snapshot = agent.snapshot();
        let access = &snapshot.config.streams[0];
        let request = Request::Stream { stream: access.stream.id, intent: Intent::Publish };
        let (answer, ..) = agent.dial(&access.plans[0].routes[0].path, &request).await.unwrap();
        assert!(matches!(answer, Signal::Refused(_)), "{answer:?}");
    });
    assert_eq!([authority_cuts, relay_cuts].map(|cuts| cuts.load(SeqCst)), [0, 0]);
}
