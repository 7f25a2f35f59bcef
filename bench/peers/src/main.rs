//! The benchmark's clients for Zenoh and Mosquitto, and a Zenoh router. The benchmark starts this program in a folder
//! that has `cert.pem` and `key.pem`. A round prints its outcome as JSON.

#[path = "../../src/drive.rs"]
mod drive;
#[path = "../../src/load.rs"]
mod load;
mod mosquitto;
mod zenoh;

use anyhow::{Result, bail};

#[tokio::main]
async fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let outcome = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["zenoh-router", address] => return zenoh::route(address).await,
        ["zenoh", address, work] => zenoh::round(address, serde_json::from_str(work)?).await?,
        ["mosquitto", address, work] => mosquitto::round(address, serde_json::from_str(work)?).await?,
        _ => bail!("use bench/run"),
    };
    println!("{}", serde_json::to_string(&outcome)?);
    Ok(())
}
