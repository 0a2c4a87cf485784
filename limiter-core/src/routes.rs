//! Route matching: a deterministic automaton with one step per path segment and one for the method.
//!
//! The daemon compiles the configured patterns into it, so matching never backtracks and costs
//! the same for five routes as for thousands.

use crate::hash::{self, Hash};
use crate::shared::Rows;

pub const MAX_NODES: u32 = 1 << 15;
pub const MAX_EDGES: u32 = 1 << 16;
/// How far from its home row an edge may lie.
pub const MAX_PROBES: u32 = 12;

row! {
    /// A state of the automaton, with the route of a request that ends in it. Row 0 is the start.
    pub struct RouteNode {
        /// The next state for a segment that has no edge.
        pub otherwise: u32,
        /// The route's position in the policy.
        pub route: u32,
        pub class: u32,
        /// 0 for an exempt route.
        pub cost: u32,
        pub priority: u32,
        _reserved: u32,
    }
}

row! {
    /// A row of an open-addressed hash table of transitions.
    pub struct RouteEdge {
        /// From [`edge_key`]; 0 in an empty row.
        pub key: u64,
        pub to: u64,
    }
}

pub struct Automaton<'a, N: ?Sized, E: ?Sized> {
    pub nodes: &'a N,
    pub edges: &'a E,
    /// The number of edge rows in use, minus one.
    pub edge_mask: u32,
}

impl<N: Rows<RouteNode> + ?Sized, E: Rows<RouteEdge> + ?Sized> Automaton<'_, N, E> {
    /// The state after a segment, given as its [`segment_label`].
    #[inline(always)]
    pub fn step(&self, from: u32, segment: u64) -> Option<u32> {
        match self.follow(from, segment) {
            Some(to) => Some(to),
            None => Some(self.nodes.row(from)?.otherwise.load()),
        }
    }

    /// The node with the route for a path that ended in `state`, given the request's [`method_label`].
    #[inline(always)]
    pub fn finish(&self, state: u32, method: u64) -> u32 {
        self.follow(state, method).unwrap_or(state)
    }

    #[inline(always)]
    fn follow(&self, from: u32, label: u64) -> Option<u32> {
        let key = edge_key(from, label);
        for probe in 0..MAX_PROBES {
            let edge = self.edges.row((key as u32).wrapping_add(probe) & self.edge_mask)?;
            match edge.key.load() {
                0 => break,
                found if found == key => return Some(edge.to.load() as u32),
                _ => {}
            }
        }
        None
    }
}

/// Case is ignored because many frameworks ignore it, and another spelling must not be cheaper.
pub fn segment_label(seed: u64, segment: &[u8]) -> u64 {
    hash::caseless(seed, segment)
}

pub fn method_label(seed: u64, method: &[u8]) -> u64 {
    hash::caseless(method_seed(seed), method)
}

/// Keeps the method `GET` apart from a segment `GET`.
#[inline(always)]
pub(crate) const fn method_seed(seed: u64) -> u64 {
    !seed
}

#[inline(always)]
pub const fn edge_key(from: u32, label: u64) -> u64 {
    Hash::new(label).push(from as u64).finish()
}
