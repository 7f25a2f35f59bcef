//! What packet loss costs a 120 Hz stream over TCP, on one path and on two, beside plain UDP.
//!
//! Each variant is a process that reads lines and one that prints them, so all are timed in the same way. They run side
//! by side, spread over each period.

use std::io::{self, BufRead, BufReader, Write};
use std::net::UdpSocket;
use std::path::Path;
use std::process::{ChildStdin, Command, Stdio};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};

use crate::namespace::{CLEAN_WIRE, LOSSY_WIRES, Namespace};
use crate::process::{Server, command_under};
use crate::round::EVENT_BYTES;
use crate::sealed::Homes;

const LOSSES_PER_THOUSAND: [u32; 3] = [0, 1, 10];
const HERTZ: u32 = 120;
const PERIOD: Duration = Duration::from_nanos(1_000_000_000 / HERTZ as u64);
/// The events at the start that are not counted.
const WARM_UP_EVENTS: usize = 2 * HERTZ as usize;
/// How long the last events are given to arrive.
const LAST_WAIT: Duration = Duration::from_secs(3);
const PERCENTILES: [f64; 4] = [0.5, 0.99, 0.999, 1.0];

/// One variant: its two processes, when each event was sent, and the thread that notes when each arrives.
struct Flow {
    name: String,
    may_lose: bool,
    processes: [Server; 2],
    input: ChildStdin,
    sent_at: Vec<Instant>,
    arrivals: JoinHandle<Vec<(String, Instant)>>,
}

/// Prints the table. Fails if Sealbus loses, repeats or reorders an event.
pub fn measure(binary: &Path, seconds: u32) -> Result<()> {
    let (mut sites, mut flows) = (Vec::new(), Vec::new());
    for per_thousand in LOSSES_PER_THOUSAND {
        let sides = Namespace::pair(per_thousand)?;
        let (homes, servers) = start_domain(binary, &sides)?;
        for paths in 1..=LOSSY_WIRES.len() {
            let name = |system| format!("{:.1}% loss, {paths} path(s), {system}", f64::from(per_thousand) / 10.0);
            flows.push(Flow::start(name("Sealbus"), false, sealbus_commands(&homes, &sides, paths)?)?);
            flows.push(Flow::start(name("UDP"), true, udp_commands(&sides, paths)?)?);
        }
        sites.push((servers, homes, sides));
    }
    let (start, step) = (Instant::now(), PERIOD / flows.len() as u32);
    for number in 0..WARM_UP_EVENTS as u32 + seconds * HERTZ {
        for (place, flow) in (0..).zip(&mut flows) {
            thread::sleep((start + PERIOD * number + step * place).saturating_duration_since(Instant::now()));
            flow.sent_at.push(Instant::now());
            flow.input.write_all(format!("{number:0EVENT_BYTES$}\n").as_bytes())?;
        }
    }
    thread::sleep(LAST_WAIT);
    println!("delay of {} events at {HERTZ} Hz, in ms:", seconds * HERTZ);
    println!("  {:<32}  median     99%   99.9%    most   over a period    lost", "");
    flows.into_iter().try_for_each(Flow::report)
}

/// Starts an authority in the west, and a linked relay at each end of each lossy wire.
fn start_domain(binary: &Path, sides @ [west, _]: &[Namespace; 2]) -> Result<(Homes, Vec<Server>)> {
    let homes = Homes::new(binary)?.under(&west.wrapper());
    homes.run("authority", &format!("init bench --listen {}:7420", west.address(CLEAN_WIRE)))?;
    let mut servers = vec![homes.start("authority", "serve --no-relay")?];
    for wire in LOSSY_WIRES {
        for (side, name) in sides.iter().zip([format!("west{wire}"), format!("east{wire}")]) {
            homes.enrol(&name, "--kind relay")?;
            let listen = format!("relay --listen {}:7421", side.address(wire));
            servers.push(homes.under(&side.wrapper()).start(&name, &listen)?);
        }
        homes.run("authority", &format!("link add west{wire} east{wire}"))?;
    }
    Ok((homes, servers))
}

/// Adds a stream with its two members, and returns the commands that publish it in the west and read it in the east.
fn sealbus_commands(homes: &Homes, [west, east]: &[Namespace; 2], paths: usize) -> Result<[Command; 2]> {
    let stream = format!("paths{paths}");
    homes.run("authority", &format!("stream add {stream}"))?;
    for (side, action) in [("west", "publish"), ("east", "subscribe")] {
        let relays: String = LOSSY_WIRES[..paths].iter().map(|wire| format!(" --at {side}{wire}")).collect();
        homes.enrol(&format!("{action}{paths}"), &relays)?;
        homes.run("authority", &format!("grant {action}{paths} {action} {stream}"))?;
    }
    let subscribe = format!("sub {stream} --format lines --paths {paths}");
    Ok([
        homes.under(&west.wrapper()).command(&format!("publish{paths}"), &format!("pub {stream} --format lines")),
        homes.under(&east.wrapper()).command(&format!("subscribe{paths}"), &subscribe),
    ])
}

/// The commands that send each line as a datagram on each path, and that print what arrives.
fn udp_commands([west, east]: &[Namespace; 2], paths: usize) -> Result<[Command; 2]> {
    let (program, port) = (std::env::current_exe()?, 9000 + paths);
    let [mut sender, mut receiver] = [west, east].map(|side| command_under(&side.wrapper(), &program));
    sender.arg("--udp-to").args(LOSSY_WIRES[..paths].iter().map(|wire| format!("{}:{port}", east.address(*wire))));
    receiver.args(["--udp-from", &port.to_string()]);
    Ok([sender, receiver])
}

/// Is the sender of [`udp_commands`].
pub fn send_datagrams(addresses: &[String]) -> Result<()> {
    let socket = UdpSocket::bind("0.0.0.0:0")?;
    eprintln!("ready");
    for line in io::stdin().lines() {
        let line = line? + "\n";
        addresses.iter().try_for_each(|address| socket.send_to(line.as_bytes(), address).map(drop))?;
    }
    Ok(())
}

/// Is the receiver of [`udp_commands`].
pub fn print_datagrams(port: u16) -> Result<()> {
    let (socket, mut datagram) = (UdpSocket::bind(("0.0.0.0", port))?, [0; 2 * EVENT_BYTES]);
    eprintln!("ready");
    loop {
        let length = socket.recv(&mut datagram)?;
        io::stdout().write_all(&datagram[..length])?;
    }
}

impl Flow {
    fn start(name: String, may_lose: bool, [mut sender, mut receiver]: [Command; 2]) -> Result<Self> {
        let mut receiver = Server::start(receiver.stdout(Stdio::piped()), "ready")?.0;
        let mut sender = Server::start(sender.stdin(Stdio::piped()), "ready")?.0;
        let (input, lines) = (sender.take_stdin()?, BufReader::new(receiver.take_stdout()?).lines());
        let arrivals = thread::spawn(|| lines.map_while(Result::ok).map(|line| (line, Instant::now())).collect());
        Ok(Self { name, may_lose, processes: [receiver, sender], input, sent_at: Vec::new(), arrivals })
    }

    fn report(self) -> Result<()> {
        let Self { name, may_lose, processes, sent_at, arrivals, .. } = self;
        drop(processes);
        let arrivals = arrivals.join().map_err(|_| anyhow!("{name}: its reader failed"))?;
        ensure!(may_lose || arrivals.len() == sent_at.len(), "{name}: {} of {} came", arrivals.len(), sent_at.len());
        let mut delays = vec![None; sent_at.len()];
        for (place, (line, at)) in arrivals.into_iter().enumerate() {
            let number = line.parse().ok().filter(|number| *number < sent_at.len() && (may_lose || *number == place));
            let number: usize = number.with_context(|| format!("{name}: event {place} is damaged or out of order"))?;
            delays[number].get_or_insert(at - sent_at[number]);
        }
        let counted = &delays[WARM_UP_EVENTS..];
        let mut arrived: Vec<Duration> = counted.iter().flatten().copied().collect();
        ensure!(!arrived.is_empty(), "{name}: nothing came");
        arrived.sort_unstable();
        let at = |share: f64| arrived[((arrived.len() - 1) as f64 * share) as usize].as_secs_f64() * 1e3;
        let percentiles: String = PERCENTILES.iter().map(|share| format!("{:>8.2}", at(*share))).collect();
        let late = arrived.iter().filter(|delay| **delay > PERIOD).count();
        let [late, lost] =
            [late, counted.len() - arrived.len()].map(|count| 100.0 * count as f64 / counted.len() as f64);
        println!("  {name:<32}{percentiles}{late:>15.3}%{lost:>7.3}%");
        Ok(())
    }
}
