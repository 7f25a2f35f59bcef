//! Why the store could not be read or written.

use sealbus_proto::wire::management::RequestRefusal;
use sealbus_proto::wire::stored::StoredError;

/// Why the store could not be read or written.
#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("the authority's database failed: {0}")]
    Database(#[from] rusqlite::Error),
    #[error("cannot read the authority's database: {0}")]
    Unreadable(#[from] StoredError),
    #[error("the database lacks changes that were made, and a recovery cannot begin: {0}")]
    RolledBack(Box<StoreError>),
    #[error("the authority's database is changing too fast to make this change; try again")]
    Contended,
    #[error(transparent)]
    Refused(#[from] RequestRefusal),
    #[error("cannot use the database at {store}: {cause}")]
    Unreachable { store: String, cause: String },
    #[error("it is not known whether the change was made, since the database at {store} did not confirm it: {cause}")]
    OutcomeUnknown { store: String, cause: String },
    #[error("without TLS, the password of the database at {0} would cross the network in the clear")]
    Plaintext(String),
    #[error("the database at {0} holds no domain")]
    Empty(String),
    #[error("the database at {0} holds a domain that this home has no key to")]
    OtherKey(String),
}
