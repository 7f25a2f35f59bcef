//! A carrier that behaves as the clouds' MQTT brokers say that they do: Mosquitto, behind a proxy that limits the rate
//! of messages and does not keep their order.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use crate::carrier_servers::Server;
use crate::carriers::domain;
use crate::harness::numbered;

/// The most messages that the proxy takes from one connection in a second.
const MAX_RATE: usize = 40;

fn read_packet(from: &mut TcpStream) -> io::Result<Vec<u8>> {
    let (mut packet, mut length) = (Vec::new(), 0);
    while packet.len() < 2 || packet[packet.len() - 1] >= 0x80 {
        let mut byte = [0];
        from.read_exact(&mut byte)?;
        length |= packet.len().checked_sub(1).map_or(0, |place| usize::from(byte[0] & 0x7F) << (7 * place));
        packet.push(byte[0]);
    }
    from.take(length as u64).read_to_end(&mut packet).map(|_| packet)
}

/// Passes on a client's packets, and counts the messages that are over the rate.
fn count_excess(mut from: TcpStream, mut to: TcpStream, excess: &AtomicU64) -> io::Result<()> {
    let mut times = VecDeque::new();
    while let Ok(packet) = read_packet(&mut from) {
        if packet[0] >> 4 == 3 {
            times.retain(|at: &Instant| at.elapsed() < Duration::from_secs(1));
            times.push_back(Instant::now());
            excess.fetch_add(u64::from(times.len() > MAX_RATE), SeqCst);
        }
        to.write_all(&packet)?;
    }
    to.shutdown(Shutdown::Both)
}

/// Passes on the broker's packets, but lets each batch that soon follows another overtake it.
fn swap_batches(mut from: TcpStream, mut to: TcpStream, swaps: &AtomicU64) -> io::Result<()> {
    let is_batch = |packet: &[u8]| packet.windows(6).any(|part| part == b"/live/");
    loop {
        let packet = read_packet(&mut from)?;
        from.set_read_timeout(Some(Duration::from_millis(100)))?;
        let is_followed = is_batch(&packet) && from.peek(&mut [0]).is_ok();
        from.set_read_timeout(None)?;
        if is_followed {
            let next = read_packet(&mut from)?;
            swaps.fetch_add(is_batch(&next).into(), SeqCst);
            to.write_all(&next)?;
        }
        to.write_all(&packet)?;
    }
}

#[test]
#[ignore = "needs mosquitto"]
fn a_paced_stream_keeps_to_the_rate_and_arrives_in_order() {
    let server = Server::mosquitto("");
    let listener = TcpListener::bind((&*server.folder.host, 0)).unwrap();
    let (via, target) = (format!("--via mqtt://{} --retain 0", listener.local_addr().unwrap()), server.address.clone());
    let counts = Arc::new([0, 0].map(AtomicU64::new));
    let shared = counts.clone();
    thread::spawn(move || {
        for (near, far) in listener.incoming().map_while(|near| Some((near.ok()?, TcpStream::connect(&target).ok()?))) {
            let (ends, up, down) =
                ((near.try_clone().unwrap(), far.try_clone().unwrap()), shared.clone(), shared.clone());
            thread::spawn(move || count_excess(ends.0, ends.1, &up[0]));
            thread::spawn(move || swap_batches(far, near, &down[1]));
        }
    });
    let domain = domain(&format!("{via} --via-limit 64KiB --via-rate {}", MAX_RATE / 2), &["bob"]);
    // Each view has a message of its own for each batch.
    (0..4).for_each(|view| _ = domain.admin(&format!("grant role:r{view} subscribe s --fields n,f{view}")));
    let subscriber = domain.start("bob", "sub s");
    domain.publish("alice", &numbered(0..20_000));
    assert_eq!(counts[0].load(SeqCst), 0);

    // This publisher has gone by the time that anyone could ask it for a batch again.
    domain.admin("stream set s --via-rate 0");
    domain.publish("alice", &numbered(20_000..60_000));
    subscriber.assert_got_all(60_000);
    assert!(counts[1].load(SeqCst) > 0);
    domain.run("admin", "stream set s --via-rate 1", 2).says("no less than 2");
}
