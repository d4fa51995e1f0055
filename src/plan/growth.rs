//! Finds concatenations that each extend the one before, as in a dense block.
//!
//! They share the buffer of the longest, so each part is written once, not once for each of them.

use rustc_hash::FxHashMap;

use crate::ir::{Module, NodeId, Op, Value};

/// With fewer concatenations, further stores from the parts' own kernels cost little.
const SHORTEST_FAMILY: usize = 6;
/// Bounds the work on a long chain.
const MOST_PARTS: usize = 128;

/// A concatenation whose parts are the first of its host's.
pub struct Growth {
    pub host: NodeId,
    pub axis: usize,
    /// With inner concatenations along the same axis taken apart.
    pub parts: Vec<Value>,
}

pub fn growths(module: &Module) -> FxHashMap<NodeId, Growth> {
    let mut all = FxHashMap::<NodeId, Growth>::default();
    for (node, instruction) in module.instructions() {
        let Op::Concat { axis } = instruction.op else { continue };
        let parts = instruction.inputs.iter().flat_map(|input| match all.get(&input.node) {
            Some(inner) if inner.axis == axis => inner.parts.clone(),
            _ => vec![*input],
        });
        let parts: Vec<_> = parts.take(MOST_PARTS + 1).collect();
        // A view might be one of the shared buffer, and no kernel reads a buffer that it writes.
        if parts.len() <= MOST_PARTS
            && !parts[1..].iter().any(|part| module[part.node].op.is_view())
        {
            all.insert(node, Growth { host: node, axis, parts });
        }
    }
    let mut longest_first: Vec<_> =
        all.iter().map(|(&node, growth)| (growth.parts.len(), node)).collect();
    longest_first.sort_unstable_by(|a, b| b.cmp(a));
    let (mut hosts, mut sizes) =
        (FxHashMap::<_, NodeId>::default(), FxHashMap::<_, usize>::default());
    for (_, node) in longest_first {
        let Some(growth) = all.get_mut(&node) else { continue };
        growth.host = hosts.get(&(growth.axis, growth.parts.clone())).copied().unwrap_or(node);
        *sizes.entry(growth.host).or_default() += 1;
        for length in (1..=growth.parts.len()).filter(|_| growth.host == node) {
            hosts.entry((growth.axis, growth.parts[..length].to_vec())).or_insert(node);
        }
    }
    all.retain(|_, growth| sizes[&growth.host] >= SHORTEST_FAMILY);
    all
}
