//! `sealbus pub` to `sealbus sub`: lines, ten times as many lines, and a large CSV file.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;
use std::process::Stdio;
use std::time::Instant;

use anyhow::{Result, ensure};
use bytes::Bytes;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, BufWriter};
use tokio::net::unix::pipe;

use crate::drive::{self, EventReceiver, EventSender, Outcome, Workload};
use crate::process::Server;
use crate::sealed::{Deployment, STREAM};

const BUFFER_BYTES: usize = 64 << 10;
const STATIONS: [&str; 4] = ["north", "south-east", "harbour", "hill top"];

/// The peak memory of `pub`, the relay and `sub`, in MiB.
pub type Peaks = [f64; 3];

pub async fn lines_round(deployment: &Deployment, work: Workload) -> Result<(Outcome, Peaks)> {
    let (mut subscriber, mut command) = (
        subscriber(deployment, "lines")?,
        deployment.homes.command("publisher", &format!("pub {STREAM} --format lines")),
    );
    let mut publisher = Server::start(command.stdin(Stdio::piped()), "ready")?.0;
    let input = BufWriter::with_capacity(BUFFER_BYTES, pipe::Sender::from_owned_fd(publisher.take_stdin()?.into())?);
    let output =
        BufReader::with_capacity(BUFFER_BYTES, pipe::Receiver::from_owned_fd(subscriber.take_stdout()?.into())?);
    let (outcome, _input) = drive::run(work, PubInput(input), vec![SubOutput(output, Vec::new())]).await?;
    Ok((outcome, [publisher.peak_memory_mib()?, deployment.relay.peak_memory_mib()?, subscriber.peak_memory_mib()?]))
}

fn subscriber(deployment: &Deployment, format: &str) -> Result<Server> {
    let mut command = deployment.homes.command("subscriber", &format!("sub {STREAM} --format {format} --idle 30s"));
    Ok(Server::start(command.stdout(Stdio::piped()), "ready")?.0)
}

/// The standard input of `sealbus pub`.
struct PubInput(BufWriter<pipe::Sender>);

impl EventSender for PubInput {
    async fn send(&mut self, event: Bytes) -> Result<()> {
        self.0.write_all(&event).await?;
        Ok(self.0.write_all(b"\n").await?)
    }

    async fn flush(&mut self) -> Result<()> {
        Ok(self.0.flush().await?)
    }
}

/// The standard output of `sealbus sub`, with a buffer for one line.
struct SubOutput(BufReader<pipe::Receiver>, Vec<u8>);

impl EventReceiver for SubOutput {
    async fn receive(&mut self, check: impl FnOnce(&[u8]) -> Result<()> + Send) -> Result<()> {
        self.1.clear();
        self.0.read_until(b'\n', &mut self.1).await?;
        check(self.1.trim_ascii_end())
    }
}

/// Writes a file with rows of about 80 bytes, whose numbers are written as serde_json writes them.
pub fn write_csv(path: &Path, bytes: usize) -> Result<()> {
    let (mut file, mut random, mut written) = (io::BufWriter::new(File::create(path)?), fastrand::Rng::with_seed(1), 0);
    writeln!(file, "time,station,seq,hz,kv,amps,mw,mvar,status")?;
    for seq in 0_u64.. {
        let mut decimal = |whole| format!("{}.{:02}{}", random.u32(whole), random.u32(..100), random.u32(1..10));
        let values = [49..51, 390..410, 100..900, 10..700, 1..90].map(&mut decimal).join(",");
        let (minute, second, station) = (seq / 60 % 60, seq % 60, STATIONS[seq as usize % STATIONS.len()]);
        let row = format!("2024-03-01T12:{minute:02}:{second:02}Z,{station},{seq},{values},ok\n");
        file.write_all(row.as_bytes())?;
        written += row.len();
        if written >= bytes {
            break;
        }
    }
    Ok(file.flush()?)
}

/// The length and the checksum of some output.
#[derive(Default)]
pub struct Summary(u64, crc32fast::Hasher);

impl Write for Summary {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0 += bytes.len() as u64;
        self.1.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Turns the file into JSON Lines, allocating nothing for a row. Returns the seconds taken, and a summary of the
/// output.
pub fn convert(path: &Path) -> Result<(f64, Summary)> {
    let (started, mut output) = (Instant::now(), io::BufWriter::with_capacity(BUFFER_BYTES, Summary::default()));
    let (mut reader, mut row) = (csv::Reader::from_path(path)?, csv::StringRecord::new());
    let names = reader.headers()?.clone();
    while reader.read_record(&mut row)? {
        for (column, (name, cell)) in names.iter().zip(&row).enumerate() {
            output.write_all(if column == 0 { b"{" } else { b"," })?;
            serde_json::to_writer(&mut output, name)?;
            output.write_all(b":")?;
            if let Ok(integer) = cell.parse::<i64>() {
                serde_json::to_writer(&mut output, &integer)?;
            } else if let Ok(real) = cell.parse::<f64>() {
                serde_json::to_writer(&mut output, &real)?;
            } else {
                serde_json::to_writer(&mut output, cell)?;
            }
        }
        output.write_all(b"}\n")?;
    }
    let summary = output.into_inner().map_err(|error| error.into_error())?;
    Ok((started.elapsed().as_secs_f64(), summary))
}

/// The seconds from starting `pub` until `sub` has printed what `convert` made.
pub fn publish_csv(deployment: &Deployment, path: &Path, expected: Summary) -> Result<(f64, Peaks)> {
    let mut subscriber = subscriber(deployment, "jsonl")?;
    let (mut output, mut got, started) = (subscriber.take_stdout()?, Summary::default(), Instant::now());
    let publisher =
        Server::spawn(&mut deployment.homes.command("publisher", &format!("pub {STREAM} {}", path.display())))?;
    let (mut buffer, mut publisher_peak) = (vec![0; BUFFER_BYTES], 0.0);
    while got.0 < expected.0
        && let length @ 1.. = output.read(&mut buffer)?
    {
        let before = got.0;
        got.write_all(&buffer[..length])?;
        // The publisher exits by itself, so its peak is read after each 16 MiB of output.
        if before >> 24 != got.0 >> 24 {
            publisher_peak = publisher.peak_memory_mib().unwrap_or(publisher_peak);
        }
    }
    let seconds = started.elapsed().as_secs_f64();
    ensure!((got.0, got.1.finalize()) == (expected.0, expected.1.finalize()), "the rows did not arrive intact");
    Ok((seconds, [publisher_peak, deployment.relay.peak_memory_mib()?, subscriber.peak_memory_mib()?]))
}
