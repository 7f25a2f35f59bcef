//! Publishes ten readings: `cargo run -p sealbus --example publish -- HOME STREAM`.

use sealbus::{Client, Event};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [home, stream] = arguments.as_slice() else { return Err("usage: publish HOME STREAM".into()) };

    let publisher = Client::open(home).await?.publisher(stream).await?;
    for reading in 0..10 {
        let json = format!(r#"{{"sensor": "boiler", "celsius": {}}}"#, 60 + reading);
        publisher.publish(Event::json(json)?.with_topic("plant/7/boiler")?).await?;
    }
    let summary = publisher.finish().await?;
    println!("{} events are stored", summary.events);
    Ok(())
}
