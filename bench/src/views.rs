//! JSON events to one subscriber in each of several views, of which every one takes every event.

use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};
use sealbus::Event;
use tokio::task::JoinSet;

use crate::drive::EventReceiver;
use crate::round::EVENT_BYTES;
use crate::sealed::{Deployment, NO_LOG, STREAM};

const READINGS: &str = r#""v1":401.5,"v2":402.5,"v3":403.5,"v4":404.5,"v5":405.5,"v6":406.5,"v7":407.5"#;

/// A deployment whose stream has several views, with one reader in each.
pub struct ViewDeployment {
    deployment: Deployment,
    views: usize,
}

impl ViewDeployment {
    /// Starts a deployment with this many views. Each but the full view has a filter and three fields.
    pub fn start(binary: &Path, views: usize) -> Result<Self> {
        let deployment = Deployment::start(binary, NO_LOG)?;
        for view in 1..views {
            let limits = format!("--where v{view}>400 --fields seq,station,v{view}");
            deployment.homes.enrol(&home(view), "")?;
            deployment.homes.run("authority", &format!("grant {} subscribe {STREAM} {limits}", home(view)))?;
        }
        Ok(Self { deployment, views })
    }

    /// Returns events a second, counting an event once it has reached every view.
    pub async fn round(&self, events: u64) -> Result<f64> {
        let mut tasks = JoinSet::new();
        for view in 0..self.views {
            let (mut subscription, rest) = (self.deployment.subscribe(&home(view)).await?, after_seq(view));
            tasks.spawn(async move {
                for number in 0..events {
                    let check = |received: &[u8]| {
                        ensure!(
                            received == content(number, &rest),
                            "event {number} was lost or damaged in view {view}"
                        );
                        Ok(())
                    };
                    subscription.receive(check).await?;
                }
                anyhow::Ok(())
            });
        }
        let (publisher, rest, started) = (self.deployment.publisher().await?, after_seq(0), Instant::now());
        tasks.spawn(async move {
            for number in 0..events {
                publisher.publish(Event::json(content(number, &rest))?).await?;
            }
            Ok(publisher.finish().await.map(drop)?)
        });
        while let Some(ended) = tasks.join_next().await {
            ended??;
        }
        Ok(events as f64 / started.elapsed().as_secs_f64())
    }
}

fn home(view: usize) -> String {
    if view == 0 { "subscriber".into() } else { format!("reader{view}") }
}

fn content(number: u64, rest: &str) -> Vec<u8> {
    let mut content = Vec::with_capacity(EVENT_BYTES);
    content.extend_from_slice(br#"{"seq":"#);
    let _ = serde_json::to_writer(&mut content, &(1_000_000_000 + number));
    content.extend_from_slice(rest.as_bytes());
    content
}

fn after_seq(view: usize) -> String {
    if view > 0 {
        return format!(r#","station":"north","v{view}":40{view}.5}}"#);
    }
    let with_note = |note: &str| format!(r#","station":"north",{READINGS},"note":"{note}"}}"#);
    with_note(&"n".repeat(EVENT_BYTES - content(0, &with_note("")).len()))
}
