//! Chooses the nodes to take, and joins them into as few parts as can be.

use std::collections::{BTreeMap, HashMap};

use hipwright::onnx::proto::OperatorSetIdProto;
use hipwright::onnx::{self, ElementType};
use hipwright::{Error, Result};

use crate::api::{Release, is_before};
use crate::graph::{Graph, Node};
use crate::translate::{Constants, excerpt};

/// The first release that can pass tensors between a plugin's nodes and its own.
const SPLITS: Release = [1, 23, 1];
/// The first that is known to take parts from more than one graph of a model.
const MANY_GRAPHS: Release = [1, 24, 4];
/// The first that gives a part the values which its branches and loops capture.
const PASSES_CAPTURES: Release = [1, 27, 0];

/// Groups of nodes, each of which can run as one. What is left out is logged. `has_parts` says
/// whether another graph of the model has some.
pub fn parts(graph: Graph, has_parts: bool) -> Result<Vec<Vec<Node>>> {
    let opsets = graph.opsets()?;
    // Bodies are offered first, but one that we can take with its branch or loop must stay whole.
    if graph.parent()?.is_some_and(|parent| try_import(parent, &opsets).is_ok()) {
        return Ok(Vec::new());
    }
    let nodes = graph.nodes()?;
    if is_before(MANY_GRAPHS) && (has_parts || is_body(graph)?) {
        let count = nodes.len();
        tracing::warn!(
            "leaving a graph of {count} nodes: before 1.24.4, ONNX Runtime lets us take from only one"
        );
        return Ok(Vec::new());
    }
    let (mut producers, mut links) = (HashMap::new(), Vec::new());
    let mut left = BTreeMap::<_, Vec<_>>::new();
    for (position, &node) in nodes.iter().enumerate() {
        let mut is_taken = !node.is_assigned()?;
        if is_taken && let Err(reason) = try_import(node, &opsets) {
            left.entry(node.operator()?).or_default().push(reason);
            is_taken = false;
        }
        let reads =
            node.reads()?.into_iter().map(|value| value.name()).collect::<Result<Vec<_>>>()?;
        let sources = reads.iter().filter_map(|name| producers.get(name).copied()).collect();
        links.push(Link { is_taken, sources });
        for value in node.writes()? {
            producers.insert(value.name()?, position);
        }
    }
    for (operator, reasons) in &left {
        let (count, first) = (reasons.len(), reasons[0].message());
        tracing::warn!("leaving {count} {operator:?} to ONNX Runtime: {first}");
    }
    if is_before(SPLITS) && !left.is_empty() {
        tracing::warn!("leaving all other nodes too: ONNX Runtime 1.23.0 cannot split a model");
        return Ok(Vec::new());
    }
    Ok(group(&links).iter().map(|part| part.iter().map(|&at| nodes[at]).collect()).collect())
}

/// 1.23 names no parent, so there only a captured value gives a body away.
fn is_body(graph: Graph) -> Result<bool> {
    let mut found = graph.parent()?.is_some();
    for node in graph.nodes()? {
        for value in node.reads()? {
            found |= value.is_captured()?;
        }
    }
    Ok(found)
}

/// Says why a node cannot be taken, if it cannot.
fn try_import(node: Node, opsets: &[OperatorSetIdProto]) -> Result<()> {
    if is_before(PASSES_CAPTURES) && !node.captures()?.is_empty() {
        return Err(Error::unsupported("before 1.27 it does not pass on what a body captures"));
    }
    for value in node.reads()?.into_iter().chain(node.writes()?) {
        // Any value may come to lie between two parts, where the runtimes must agree on its bytes.
        if ElementType::from_code(value.tensor_type()?.0)?.bits() < 8 && !value.is_constant()? {
            return Err(Error::unsupported("it computes values of less than a byte"));
        }
    }
    let alone = excerpt(&[node], &node.writes()?, Constants::Small)?;
    onnx::parse(alone.into_model(opsets.to_vec()), &Default::default()).map(drop)
}

struct Link {
    is_taken: bool,
    /// The earlier nodes that it reads.
    sources: Vec<usize>,
}

/// A node's part is the greatest number of times that a path to it leaves our nodes and returns. No
/// path can then leave a part and come back to it.
fn group(links: &[Link]) -> Vec<Vec<usize>> {
    // For each node, the first part that its readers may be in.
    let mut earliest: Vec<usize> = Vec::new();
    let mut parts: Vec<Vec<usize>> = Vec::new();
    for (position, Link { is_taken, sources }) in links.iter().enumerate() {
        let after =
            |&source: &usize| earliest[source] + usize::from(links[source].is_taken && !is_taken);
        let part = sources.iter().map(after).max().unwrap_or(0);
        earliest.push(part);
        if *is_taken {
            parts.resize(parts.len().max(part + 1), Vec::new());
            parts[part].push(position);
        }
    }
    parts
}

#[cfg(test)]
mod tests {
    use super::*;

    fn grouped(nodes: &[(bool, &[usize])]) -> Vec<Vec<usize>> {
        let link =
            |&(is_taken, sources): &(bool, &[usize])| Link { is_taken, sources: sources.into() };
        group(&Vec::from_iter(nodes.iter().map(link)))
    }

    #[test]
    fn only_a_path_through_a_foreign_node_splits_a_part() {
        let around =
            grouped(&[(true, &[]), (false, &[0]), (false, &[1]), (true, &[0]), (true, &[2, 3])]);
        assert_eq!(around, [vec![0, 3], vec![4]]);
        assert_eq!(grouped(&[(false, &[]), (true, &[]), (true, &[0, 1]), (false, &[2])]), [[1, 2]]);
    }
}
