//! `store`: moves the domain to PostgreSQL, and forgets servers that have gone.

use sealbus_node::Home;
use sealbus_server::authority::Authority;
use sealbus_server::store::{STORE_KEY, StoreUrl};

use crate::failure::{Exit, Failure};

pub(crate) async fn run_move(home: &Home, url: &str, allows_plaintext: bool) -> Result<(), Failure> {
    move_domain(home, url, allows_plaintext).await?.inspect(|url| say!("the domain is at {url}"));
    Ok(())
}

pub(crate) async fn forget(authority: &Authority, address: String) -> Result<(), Failure> {
    if authority.running_servers().await?.contains(&address) {
        return Err(Failure::new(Exit::BadInput, format!("the server at {address} is running")).help("stop it first"));
    }
    authority.change(|draft| draft.forget_server(&address)).await??;
    say!("nodes are no longer told of {address}");
    Ok(())
}

/// Moves the domain to `url`, and says so. If it was there already, this says nothing and returns the URL.
pub(super) async fn move_domain(home: &Home, url: &str, allows_plaintext: bool) -> Result<Option<StoreUrl>, Failure> {
    let url: StoreUrl = url.parse().map_err(|problem| Failure::new(Exit::Unreachable, problem))?;
    let url = url.or_password(std::env::var("PGPASSWORD").ok());
    if !Authority::use_store(home, url.clone(), allows_plaintext).await? {
        return Ok(Some(url));
    }
    let key = home.path().join(STORE_KEY);
    say!("moved the domain to {url}, and wiped its SQLite file");
    say!("note: only {} opens that database, so back it up, and keep it secret", key.display());
    say!("note: for a further server, copy that file to an empty home, and run there: sealbus serve --listen ADDR");
    Ok(None)
}
