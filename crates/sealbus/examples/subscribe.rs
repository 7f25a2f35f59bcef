//! Prints what has matched a filter since the last time it ran:
//! `cargo run -p sealbus --example subscribe -- HOME STREAM 'celsius > 65'`.

use futures_util::TryStreamExt;
use sealbus::{Client, Delivery, StartAt, SubscribeOptions};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [home, stream, filter] = arguments.as_slice() else { return Err("usage: subscribe HOME STREAM FILTER".into()) };

    let options = SubscribeOptions::default().filter(filter.parse()?).start_at(StartAt::Beginning);
    let mut subscription =
        Client::open(home).await?.subscribe(stream, options.durable("example").stop_at_end()).await?;
    while let Some(delivery) = subscription.try_next().await? {
        match delivery {
            Delivery::Event(received) => {
                println!("{}: {}", received.publisher, String::from_utf8_lossy(received.event.content()));
            }
            Delivery::Notice(notice) => eprintln!("{notice}"),
        }
    }
    subscription.commit().await?;
    Ok(())
}
