//! Credentials: the nodes of each attribute's tree of values, on which peers route.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::attribute::AttributeKind;
use super::cell::{Cell, Coordinate};
use super::region::{Bound, Region};
use super::schema::Schema;

/// The most credentials that one subscription routes on. It has a virtual peer for each.
pub const MAX_CREDENTIALS: usize = 64;

/// A node of one attribute's tree, which stands for all the events whose values lie under it.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Credential {
    /// The attribute's position in the schema.
    pub tree: u8,
    /// The steps from the root: a number's bits, an affix's bytes, or a whole string's bucket. The root matches every
    /// event.
    pub path: Vec<u8>,
}

impl Credential {
    /// Whether `other` is this node or lies under it.
    pub fn covers(&self, other: &Self) -> bool {
        self.tree == other.tree && other.path.starts_with(&self.path)
    }

    /// The node on the way to this one that is `level` steps from the root. `None` if that is deeper than this one.
    pub fn ancestor(&self, level: usize) -> Option<Self> {
        Some(Self { tree: self.tree, path: self.path.get(..level)?.to_vec() })
    }

    fn child(&self, step: u8) -> Self {
        Self { tree: self.tree, path: [&self.path[..], &[step]].concat() }
    }
}

impl Schema {
    /// How many levels a tree has below its root.
    pub fn levels(&self, tree: u8) -> usize {
        self.attributes.get(usize::from(tree)).map_or(0, |attribute| attribute.kind.levels().min(self.depth).into())
    }

    /// The credential that each of a capsule's routing tags stands for. `None` at the levels that an absent or short
    /// value does not reach.
    pub fn route_of(&self, cell: &Cell) -> Vec<Option<Credential>> {
        let nodes = |(tree, coordinate): (u8, &Coordinate)| {
            let path = match (&self.attributes[usize::from(tree)].kind, coordinate) {
                (AttributeKind::Number(axis), Coordinate::Number(cell)) => axis.path(*cell, axis.bits()),
                (kind, Coordinate::Text(text)) => self.text_path(kind, text),
                _ => Vec::new(),
            };
            let leaf = Credential { tree, path };
            (1..=self.levels(tree)).map(move |level| leaf.ancestor(level))
        };
        (0..).zip(&cell.0).flat_map(nodes).collect()
    }

    /// The position of the routing tag that a credential is tested against. `None` for a root.
    pub fn tag_of(&self, credential: &Credential) -> Option<usize> {
        let earlier: usize = (0..credential.tree).map(|tree| self.levels(tree)).sum();
        Some(earlier + credential.path.len().checked_sub(1)?)
    }

    /// Credentials of which at least one matches each event that is both granted and wanted. With `splits`, each
    /// range is given in halves, for different parents.
    pub fn credentials(&self, granted: &[Region], wanted: &[Region], splits: bool) -> Vec<Credential> {
        let mut all = BTreeSet::new();
        for (grant, both) in granted
            .iter()
            .flat_map(|grant| wanted.iter().filter_map(move |wanted| Some((grant, grant.intersection(wanted)?))))
        {
            let trees = (0..both.0.len()).filter(|tree| grant.0[*tree].is_some() || grant.is_everything());
            let covers = trees.map(|tree| simplify(self.nodes(&both, tree as u8).collect(), self));
            let useful: Vec<Credential> = covers.flatten().filter(|node| !node.path.is_empty()).collect();
            all.extend(if useful.is_empty() { vec![Credential::default()] } else { useful });
        }
        let all = simplify(all, self);
        if all.len() > MAX_CREDENTIALS / 2 || all.iter().any(|node| node.path.is_empty()) {
            let is_widest = wanted.iter().any(Region::is_everything);
            return if is_widest {
                vec![Credential::default()]
            } else {
                self.credentials(granted, &[self.everything()], splits)
            };
        }
        let halves = |node: Credential| match splits && self.is_binary(&node) && self.has_node(&node.child(0)) {
            true => vec![node.child(0), node.child(1)],
            false => vec![node],
        };
        all.into_iter().flat_map(halves).collect()
    }

    /// Whether a subscriber with these regions may have the route key of a credential.
    ///
    /// A route key tells one bit about every event, granted or not. A grant therefore allows only nodes within its own
    /// bounds, rounded out to the routing depth, or all nodes if it has no bounds.
    pub fn permits(&self, granted: &[Region], credential: &Credential) -> bool {
        if !self.has_node(credential) || granted.iter().any(Region::is_everything) {
            return self.has_node(credential);
        }
        // A root takes any peer as a child, and would be given their route keys. It is allowed only where the grant
        // cannot be routed on anything narrower.
        if credential.path.is_empty() {
            return self.credentials(granted, &[self.everything()], false) == [credential.clone()];
        }
        // A grant of a whole string allows only its own node, since the nodes below that are for other strings.
        let is_whole = |grant: &&Region| matches!(grant.0[usize::from(credential.tree)], Some(Bound::Exact(_)));
        let (whole, others): (Vec<&Region>, _) = granted.iter().partition(is_whole);
        let nodes =
            |grants: Vec<&Region>| grants.into_iter().flat_map(|one| self.nodes(one, credential.tree)).collect();
        simplify(nodes(others), self).iter().any(|node| node.covers(credential)) || nodes(whole).contains(credential)
    }

    /// Whether the credential names one of the schema's trees, and is within its depth.
    fn has_node(&self, credential: &Credential) -> bool {
        usize::from(credential.tree) < self.attributes.len().max(1)
            && credential.path.len() <= self.levels(credential.tree)
    }

    /// Whether the credential is in a number's tree, where every node has two children.
    fn is_binary(&self, credential: &Credential) -> bool {
        matches!(self.attributes.get(usize::from(credential.tree)), Some(one) if matches!(one.kind, AttributeKind::Number(_)))
    }

    /// The nodes of one tree that cover a region. There are none if the region does not bound that attribute.
    fn nodes(&self, region: &Region, tree: u8) -> impl Iterator<Item = Credential> {
        let levels = self.levels(tree);
        let paths = match (&self.attributes[usize::from(tree)].kind, &region.0[usize::from(tree)]) {
            (AttributeKind::Number(axis), Some(Bound::Cells(cells))) => axis.cover(cells, levels as u8),
            (kind, Some(Bound::Exact(text) | Bound::StartsWith(text))) => vec![self.text_path(kind, text)],
            _ => Vec::new(),
        };
        paths.into_iter().map(move |path| Credential { tree, path: path.into_iter().take(levels).collect() })
    }

    /// A string's path in its tree. Whole strings are hashed into shared buckets, which bounds the number of roots. The
    /// hash is FNV-1a, folded.
    fn text_path(&self, kind: &AttributeKind, text: &[u8]) -> Vec<u8> {
        if *kind != AttributeKind::Text {
            return text.to_vec();
        }
        let hash = text.iter().fold(0x811c_9dc5_u32, |hash, byte| (hash ^ u32::from(*byte)).wrapping_mul(0x0100_0193));
        vec![((hash ^ (hash >> 16)) % (1 << self.depth)) as u8]
    }
}

/// Drops the nodes that others cover, and puts a parent in place of both its halves.
fn simplify(nodes: BTreeSet<Credential>, schema: &Schema) -> BTreeSet<Credential> {
    let mut kept: Vec<Credential> = Vec::new();
    for mut node in nodes {
        if kept.last().is_some_and(|last| last.covers(&node)) {
            continue;
        }
        while let Some(parent) = node.ancestor(node.path.len().wrapping_sub(1)).filter(|_| schema.is_binary(&node))
            && kept.pop_if(|last| *last == parent.child(0)).is_some()
        {
            node = parent;
        }
        kept.push(node);
    }
    kept.into_iter().collect()
}
