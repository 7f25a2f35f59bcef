//! What can happen in a scenario, and the mistakes that can be planted in one.

/// A mistake in how the publisher is driven.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Flaw {
    /// It shows the authority no head.
    ShowsNoHead,
    /// Its home does not keep a policy that a relay has handed over.
    ForgetsOffer,
    /// It takes a relay's policy whether or not that includes the narrowings that it knows.
    IgnoresLineage,
}

/// A node that keeps a home.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Node {
    Publisher,
    Relay,
}

/// How much of a conversation with the authority arrives.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Reach {
    /// The node's first messages, and no answer.
    Opening,
    /// The answers too, but not the node's replies to those.
    Answers,
    Everything,
}

/// One step.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Step {
    /// The operator takes a field from `eve`.
    Narrow,
    /// The operator revokes `eve`.
    Revoke,
    /// The operator makes other changes, which take the policy version past that of the narrowing.
    Rotate,
    Restore,
    RollBack,
    Confirm,
    Connect(Node, Reach),
    /// The publisher begins a run at the relay, without the authority.
    Publish,
}
