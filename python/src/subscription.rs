//! A subscription that one thread or task may commit, change or close while another waits on it.

use std::sync::Arc;

use pyo3::prelude::*;
use sealbus::Filter;
use tokio::sync::{Mutex, MutexGuard, watch};

use crate::convert::IntoDelivery;
use crate::failure::{Failure, invalid};
use crate::operation::Operation;
use crate::runtime::RuntimeBound;

/// The native half of a Python subscription.
#[pyclass(frozen, module = "sealbus._native")]
pub(crate) struct Subscription {
    #[pyo3(get)]
    has_earlier_events: bool,
    inner: RuntimeBound<Arc<SharedSubscription>>,
}

/// A subscription, as the operations in progress on it share it.
struct SharedSubscription {
    subscription: Mutex<sealbus::Subscription>,
    /// Held by a call that waits for the subscription, so that a receiver does not take it back first.
    priority: Mutex<()>,
    /// Whether the subscription is closed. Any update of this makes receivers release the subscription.
    is_closed: watch::Sender<bool>,
}

impl Subscription {
    pub(crate) fn new(subscription: sealbus::Subscription) -> Self {
        let (priority, is_closed) = Default::default();
        let has_earlier_events = subscription.has_earlier_events();
        let shared = SharedSubscription { subscription: subscription.into(), priority, is_closed };
        Self { has_earlier_events, inner: RuntimeBound::new(shared.into()) }
    }

    fn shared(&self) -> Result<Arc<SharedSubscription>, Failure> {
        self.inner.with(|shared| shared.clone())
    }
}

#[pymethods]
impl Subscription {
    /// An operation whose result is the next delivery. That is `None` after the last, and once the subscription is
    /// closed.
    fn recv(&self) -> Operation {
        let shared = self.shared();
        Operation::new(async move {
            let shared = match shared {
                Err(Failure::Closed) => return Ok(None),
                other => other?,
            };
            let mut is_closed = shared.is_closed.subscribe();
            while !*is_closed.borrow_and_update() {
                let receiving = async {
                    drop(shared.priority.lock().await);
                    shared.subscription.lock().await.recv().await
                };
                tokio::select! {
                    biased;
                    delivery = receiving => return Ok(delivery?.map(IntoDelivery)),
                    _ = is_closed.changed() => {}
                }
            }
            Ok(None)
        })
    }

    fn commit(&self) -> Operation {
        let shared = self.shared();
        Operation::new(async move { Ok(shared?.interrupt().await.commit().await?) })
    }

    fn set_filters(&self, filters: Vec<String>) -> Operation {
        let shared = self.shared();
        Operation::new(async move {
            let filters: Result<Vec<Filter>, _> = filters.iter().map(|text| text.parse()).collect();
            let filters = filters.map_err(invalid("filters"))?;
            Ok(shared?.interrupt().await.set_filters(filters).await?)
        })
    }

    fn is_caught_up(&self) -> Operation {
        let shared = self.shared();
        Operation::new(async move { Ok(shared?.interrupt().await.is_caught_up()) })
    }

    fn check_connection(&self) -> Operation {
        let shared = self.shared();
        Operation::new(async move { Ok(shared?.interrupt().await.check_connection()?) })
    }

    fn close(&self) {
        let _ = self.inner.with(|shared| shared.is_closed.send_replace(true));
        self.inner.release();
    }
}

impl SharedSubscription {
    /// Locks the subscription, and makes any receiver that is waiting with the lock release it first.
    async fn interrupt(&self) -> MutexGuard<'_, sealbus::Subscription> {
        let _priority = self.priority.lock().await;
        self.is_closed.send_modify(|_| {});
        self.subscription.lock().await
    }
}
