//! Requests whose handler or client misbehaves.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use sealbus_authority::NewDomain;
use sealbus_node::Home;
use tempfile::TempDir;

use super::turns::MAX_RUNNING;
use super::{RequestListener, Requester, Requests, nudge, send_request};
use crate::authority::Authority;

fn handle(authority: Arc<Authority>, request: Bytes, requester: Requester) -> LocalBoxFuture<'static, ()> {
    Box::pin(async move {
        assert_ne!(request, "panic");
        let answer = if request == "ask" { requester.ask(b"?".into()).await } else { Some(request) };
        match answer {
            Some(answer) => requester.reply(answer.into()),
            None => std::fs::write(authority.home.path().join("finished"), "").unwrap(),
        }
    })
}

async fn listening() -> (TempDir, Home, RequestListener) {
    let folder = tempfile::tempdir().unwrap();
    let home = Home::new(folder.path());
    let domain = NewDomain { domain: "acme".parse().unwrap(), listen: "127.0.0.1:0".into(), advertise: None };
    let requests = Arc::new(Requests::new(Authority::create(&home, domain, None).await.unwrap().into()));
    let listener = RequestListener::bind(requests.clone()).unwrap();
    assert!(send_request(&home, b"early").await.is_err());
    requests.open(handle);
    (folder, home, listener)
}

#[tokio::test]
async fn a_panic_ends_only_its_own_request() {
    let (_folder, home, _listener) = listening().await;
    assert!(send_request(&home, b"panic").await.unwrap().0.next().await.is_err());
    nudge(&home).await;
    assert_eq!(send_request(&home, b"echo").await.unwrap().0.next().await.unwrap(), "echo");
}

#[tokio::test]
async fn a_client_beyond_the_limit_is_turned_away_and_one_that_goes_leaves_its_request_to_finish() {
    let (_folder, home, _listener) = listening().await;
    let mut clients = Vec::new();
    for _ in 0..MAX_RUNNING {
        let (mut replies, answers) = send_request(&home, b"ask").await.unwrap();
        assert_eq!(replies.next().await.unwrap(), "?");
        clients.push((replies, answers));
    }
    assert!(send_request(&home, b"echo").await.is_err());
    clients.pop();
    let has_room = async {
        while send_request(&home, b"echo").await.is_err() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), has_room).await.unwrap();
    assert!(home.path().join("finished").exists());
    let (replies, answers) = &mut clients[0];
    answers.send(b"!").await.unwrap();
    assert_eq!(replies.next().await.unwrap(), "!");
}
