//! Many devices through one C37.118 gateway, a relay and a subscriber, and the CPU time that those take.

use std::io::{BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Stdio;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use sealbus_sim::phasors::{Pmu, is_data};

use crate::process::Server;
use crate::sealed::{Deployment, STREAM};

const DEVICES: u16 = 500;
const PER_SECOND: u32 = 60;
const SECONDS: u32 = 30;

fn source(idcode: u16) -> Pmu {
    Pmu { per_second: PER_SECOND, ..Pmu::new(idcode, &[&format!("Station {idcode}")]) }
}

pub fn measure(binary: &Path) -> Result<bool> {
    let Deployment { relay, authority, homes } = Deployment::start(binary, &format!("--rate {PER_SECOND}"))?;
    let mut command = homes.command("subscriber", &format!("sub {STREAM} --format c37118"));
    let mut subscriber = Server::start(command.stdout(Stdio::piped()), "ready")?.0;
    let listeners = (0..DEVICES).map(|_| TcpListener::bind("127.0.0.1:0")).collect::<Result<Vec<_>, _>>()?;
    let mut arguments = format!("gateway c37118 {STREAM}");
    for (listener, idcode) in listeners.iter().zip(0..) {
        arguments += &format!(" --connect {}/{idcode}", listener.local_addr()?);
    }
    let gateway = homes.start("publisher", &arguments)?;
    let mut devices =
        listeners.iter().zip(0..).map(|(listener, idcode)| greet(listener, idcode)).collect::<Result<Vec<_>>>()?;
    let (output, (verdict, checked)) = (subscriber.take_stdout()?, mpsc::channel());
    thread::spawn(move || verdict.send(check(output)));

    let processes = [("gateway", &gateway), ("relay", &relay), ("subscriber", &subscriber), ("authority", &authority)];
    let used = || processes.iter().map(|(_, process)| process.cpu_seconds()).collect::<Result<Vec<_>>>();
    let (before, started) = (used()?, Instant::now());
    // The devices' frames are spread over each period, which costs more than a burst would.
    for tick in 0..PER_SECOND * SECONDS {
        for ((source, stream), place) in devices.iter_mut().zip(0..) {
            if place % 25 == 0 {
                let due = (f64::from(tick) + f64::from(place) / f64::from(DEVICES)) / f64::from(PER_SECOND);
                thread::sleep(Duration::from_secs_f64(due).saturating_sub(started.elapsed()));
            }
            stream.write_all(&source.data(tick))?;
        }
    }
    let frames = checked.recv_timeout(Duration::from_secs(30)).context("frames were lost")??;
    let (after, elapsed) = (used()?, started.elapsed().as_secs_f64());

    println!(
        "{DEVICES} devices at {PER_SECOND} frames a second: all {frames} frames arrived intact, in {elapsed:.2} s"
    );
    let cores: Vec<f64> =
        after.iter().zip(before).map(|(after, before)| (after - before) / f64::from(SECONDS)).collect();
    processes.iter().zip(&cores).for_each(|((name, _), cores)| println!("  {name:<12}{cores:>6.2} cores"));
    let total: f64 = cores.iter().sum();
    println!("  {:<12}{total:>6.2} cores (target: under 1)", "in all");
    Ok(total < 1.0 && elapsed < f64::from(SECONDS + 1))
}

/// Answers the request for a configuration, and waits to be started.
fn greet(listener: &TcpListener, idcode: u16) -> Result<(Pmu, TcpStream)> {
    let (source, mut stream, mut command) = (source(idcode), listener.accept()?.0, [0; 18]);
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(Duration::from_secs(10)))?;
    while command[15] != 2 {
        stream.read_exact(&mut command)?;
        if command[15] == 5 {
            stream.write_all(&source.config())?;
        }
    }
    Ok((source, stream))
}

/// Checks that each device's frames come in order and unchanged, and returns how many there were.
fn check(output: impl Read) -> Result<u32> {
    let (mut output, mut frame) = (BufReader::with_capacity(64 << 10, output), vec![0; 64 << 10]);
    let mut expected: Vec<_> = (0..DEVICES).map(|idcode| (source(idcode), 0)).collect();
    let (mut count, total) = (0, u32::from(DEVICES) * PER_SECOND * SECONDS);
    while count < total {
        output.read_exact(&mut frame[..6])?;
        let [size, idcode] = [2, 4].map(|at| usize::from(u16::from_be_bytes([frame[at], frame[at + 1]])));
        output.read_exact(frame.get_mut(6..size).context("a frame is too short")?)?;
        if is_data(&frame) {
            let (source, tick) = expected.get_mut(idcode).context("a frame is from no device")?;
            ensure!(frame[..size] == source.data(*tick), "frame {tick} of device {idcode} was lost or changed");
            (*tick, count) = (*tick + 1, count + 1);
        }
    }
    Ok(count)
}
