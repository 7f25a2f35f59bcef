//! Two network namespaces, joined by wires that lose packets.

use std::process::Command;

use anyhow::{Context, Result, ensure};

/// The wires that lose packets.
pub const LOSSY_WIRES: [u8; 2] = [1, 2];
/// The wire that loses none.
pub const CLEAN_WIRE: u8 = 3;

/// A network namespace, which is deleted when this is dropped.
pub struct Namespace {
    name: String,
    /// The last byte of its addresses.
    host: u8,
}

impl Namespace {
    /// Makes two namespaces. Each end of each lossy wire drops this many of a thousand packets that arrive, at random.
    pub fn pair(per_thousand: u32) -> Result<[Self; 2]> {
        let (west, east) = (Self::new(per_thousand, 1)?, Self::new(per_thousand, 2)?);
        for wire in LOSSY_WIRES.into_iter().chain([CLEAN_WIRE]) {
            west.run(&format!("ip link add wire{wire} type veth peer name wire{wire} netns {}", east.name))?;
            for side in [&west, &east] {
                side.run(&format!("ip address add {}/24 dev wire{wire}", side.address(wire)))?;
                side.run(&format!("ip link set wire{wire} up"))?;
            }
        }
        Ok([west, east])
    }

    fn new(per_thousand: u32, host: u8) -> Result<Self> {
        let name = format!("sealbus-bench-{}-{per_thousand}-{host}", std::process::id());
        run(&format!("ip netns add {name}")).context("this part needs root, iproute2 and nftables")?;
        let this = Self { name, host };
        this.run("ip link set lo up")?;
        this.run("nft add table inet loss")?;
        this.run("nft add chain inet loss incoming { type filter hook input priority 0 ; }")?;
        for wire in LOSSY_WIRES.into_iter().filter(|_| per_thousand > 0) {
            let rule = format!("iifname wire{wire} numgen random mod 1000 lt {per_thousand} drop");
            this.run(&format!("nft add rule inet loss incoming {rule}"))?;
        }
        Ok(this)
    }

    pub fn address(&self, wire: u8) -> String {
        format!("10.77.{wire}.{}", self.host)
    }

    /// The command under which a program runs in this namespace.
    pub fn wrapper(&self) -> String {
        format!("ip netns exec {}", self.name)
    }

    fn run(&self, command: &str) -> Result<()> {
        run(&format!("{} {command}", self.wrapper()))
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        let _ = run(&format!("ip netns delete {}", self.name));
    }
}

fn run(command: &str) -> Result<()> {
    let mut words = command.split(' ');
    let output = Command::new(words.next().unwrap_or_default()).args(words).output()?;
    ensure!(output.status.success(), "{command}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}
