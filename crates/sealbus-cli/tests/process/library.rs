//! The client library, on a runtime with one thread.

use futures_util::{StreamExt, TryStreamExt};
use sealbus::{Client, Delivery, Error, Event, StartAt, SubscribeOptions};

use crate::harness::Domain;

#[tokio::test]
async fn a_subscription_is_a_stream_that_can_be_sent_to_another_task() {
    let domain = Domain::new("", &["bob"]);
    let bob = Client::open(domain.path("bob")).await.unwrap();
    let subscription =
        bob.subscribe("s", SubscribeOptions::default().filter("n >= 1000".parse().unwrap())).await.unwrap();
    let reader = tokio::spawn(subscription.take(2).try_collect::<Vec<Delivery>>());

    let alice = Client::open(domain.path("alice")).await.unwrap();
    let publisher = alice.publisher("s").await.unwrap();
    let run = publisher.run();
    let writer = tokio::spawn(async move {
        for number in 0..1002 {
            publisher.publish(Event::json(format!("{{\"n\":{number}}}")).unwrap()).await.unwrap();
        }
        publisher.finish().await.unwrap()
    });
    assert_eq!(writer.await.unwrap().events, 1002);
    assert_eq!(alice.stored_events("s", run).await, Ok(Some(1002)));
    let deliveries = reader.await.unwrap().unwrap();
    assert!(
        matches!(&deliveries[1], Delivery::Event(last) if (last.seq, last.run, &*last.publisher) == (1001, run, "alice"))
    );
    assert!(matches!(bob.publisher("s").await, Err(Error::MayNotPublish { .. })));
}

#[tokio::test]
async fn only_what_is_committed_is_not_delivered_again() {
    let domain = Domain::new("", &["bob"]);
    domain.publish("alice", &crate::harness::numbered(0..3));
    let bob = Client::open(domain.path("bob")).await.unwrap();
    let mut seen = Vec::new();
    for commits in [true, false, true] {
        let mut subscription =
            bob.subscribe("s", SubscribeOptions::default().start_at(StartAt::Beginning).durable("d")).await.unwrap();
        let Some(Delivery::Event(received)) = subscription.recv().await.unwrap() else { panic!() };
        seen.push(received.seq);
        if commits {
            subscription.commit().await.unwrap();
        }
    }
    assert_eq!(seen, [0, 1, 1]);
}
