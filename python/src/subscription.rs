//! A subscription that one thread or task may commit, change or close while another waits on it.

use std::sync::Arc;

use pyo3::prelude::*;
use sealbus::Filter;
use tokio::sync::{Mutex, MutexGuard, watch};

use crate::convert::{Delivered, Failure, invalid};
use crate::operation::{Held, Operation};

#[pyclass(frozen, module = "sealbus._native")]
pub(crate) struct Subscription(Held<Arc<Shared>>);

struct Shared {
    subscription: Mutex<sealbus::Subscription>,
    /// Held by whoever wants a receiver to let go.
    right_of_way: Mutex<()>,
    /// Whether it is closed. It is also touched to make receivers let go.
    is_closed: watch::Sender<bool>,
}

impl Subscription {
    pub(crate) fn new(subscription: sealbus::Subscription) -> Self {
        let (right_of_way, is_closed) = Default::default();
        Self(Held::new(Arc::new(Shared { subscription: subscription.into(), right_of_way, is_closed })))
    }

    fn shared(&self) -> Result<Arc<Shared>, Failure> {
        self.0.with(|shared| shared.clone())
    }
}

#[pymethods]
impl Subscription {
    /// Its result is `None` after the last delivery, and once it is closed.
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
                    drop(shared.right_of_way.lock().await);
                    shared.subscription.lock().await.recv().await
                };
                tokio::select! {
                    biased;
                    delivery = receiving => return Ok(delivery?.map(Delivered)),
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

    fn close(&self) {
        let _ = self.0.with(|shared| shared.is_closed.send_replace(true));
        self.0.release();
    }
}

impl Shared {
    async fn interrupt(&self) -> MutexGuard<'_, sealbus::Subscription> {
        let _right = self.right_of_way.lock().await;
        self.is_closed.send_modify(|_| {});
        self.subscription.lock().await
    }
}
