//! The most that a server between a publisher and its subscribers could do: copy bytes, with no TLS and no protocol.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::process::Command;

use anyhow::Result;
use bytes::Bytes;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader, BufWriter};
use tokio::net::TcpStream;

use crate::drive::{self, Inlet, Outcome, Outlet, Work};
use crate::process::Server;

const BUFFER_BYTES: usize = 64 << 10;

pub async fn round(work: Work) -> Result<Outcome> {
    let mut command = Command::new(std::env::current_exe()?);
    let (_server, address) =
        Server::start(command.args(["--fan-out", &work.subscribers.to_string()]), "listening on ")?;
    let mut inlets = Vec::new();
    for _ in 0..work.subscribers {
        inlets.push(Reader(
            BufReader::with_capacity(BUFFER_BYTES, TcpStream::connect(&address).await?),
            vec![0; work.bytes],
        ));
    }
    let socket = TcpStream::connect(&address).await?;
    socket.set_nodelay(true)?;
    let capacity = if work.per_second.is_some() { 0 } else { BUFFER_BYTES };
    Ok(drive::run(work, Writer(BufWriter::with_capacity(capacity, socket)), inlets).await?.0)
}

/// Copies the last connection's bytes to those that came before it.
pub fn serve(subscribers: usize) -> Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    eprintln!("listening on {}", listener.local_addr()?);
    let mut outputs = listener.incoming().take(subscribers).collect::<Result<Vec<_>, _>>()?;
    outputs.iter().try_for_each(|output| output.set_nodelay(true))?;
    let (mut input, mut buffer) = (listener.accept()?.0, vec![0; BUFFER_BYTES]);
    while let length @ 1.. = input.read(&mut buffer)? {
        outputs.iter_mut().try_for_each(|output| output.write_all(&buffer[..length]))?;
    }
    Ok(())
}

struct Writer(BufWriter<TcpStream>);

impl Outlet for Writer {
    async fn send(&mut self, event: Bytes) -> Result<()> {
        Ok(self.0.write_all(&event).await?)
    }

    async fn flush(&mut self) -> Result<()> {
        Ok(self.0.flush().await?)
    }
}

struct Reader(BufReader<TcpStream>, Vec<u8>);

impl Inlet for Reader {
    async fn receive(&mut self, check: impl FnOnce(&[u8]) -> Result<()> + Send) -> Result<()> {
        self.0.read_exact(&mut self.1).await?;
        check(&self.1)
    }
}
