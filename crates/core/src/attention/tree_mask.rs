//! The mask of a speculative draft, as a mask function. So every kernel over a cache has it.

use undivided_expr::function::{Function, Node};

use super::functions::MAX_TENSORS;
use super::{Functions, Problem};
use crate::check::ensure_dtype;
use crate::{DType, Result, View, ensure};

/// `functions`, with a mask function that also hides what `tree` does among the last `queries` keys.
pub fn with_tree_mask(functions: Option<Functions>, tree: &View, problem: &Problem) -> Result<Option<Functions>> {
    let (batch, queries) = (problem.sizes.batch, problem.sizes.queries);
    ensure!(!problem.is_packed(), Value, "expected a dense batch of queries with tree_mask, got cu_seqlens_q");
    ensure!(
        problem.diagonal.is_none(),
        Value,
        "expected the queries to be the last tokens with tree_mask, got a top-left alignment or a diagonal"
    );
    ensure_dtype("tree_mask", tree, DType::Bool)?;
    let shape = [batch, 1, queries, queries];
    ensure!(
        tree.shape() == shape || tree.shape() == [1, 1, queries, queries],
        Value,
        "expected tree_mask of shape (batch or 1, 1, queries, queries) = {shape:?}, got {:?}",
        tree.shape()
    );
    if tree.elements() == 0 {
        return Ok(functions);
    }
    let mut graph = functions.map(|functions| functions.graph.0.clone()).unwrap_or_default();
    let numbers: Vec<_> = functions.iter().flat_map(Functions::numbers).collect();
    let mut tensors: Vec<_> = functions.iter().flat_map(Functions::tensors).copied().collect();
    ensure!(
        tensors.len() < MAX_TENSORS,
        Unsupported,
        "expected functions that capture under {MAX_TENSORS} tensors beside tree_mask, got {MAX_TENSORS}"
    );
    tensors.push(tree.rearranged([0, 2, 3].map(Some)));

    let mut add = |node: Node| {
        graph.nodes.push(node);
        graph.nodes.len() - 1
    };
    let [sequence, row, key, zero] = [Node::Sequence, Node::DraftQuery, Node::DraftKey, Node::Integer(0)].map(&mut add);
    // An index that cannot be negative needs no wrapping. One beyond its axis is clamped, so a batch of 1 broadcasts.
    let column = add(Node::Apply(Function::ClampMin, vec![key, zero]));
    let is_earlier = add(Node::Apply(Function::Lt, vec![key, zero]));
    let is_ancestor = add(Node::Load(tensors.len() - 1, vec![sequence, row, column]));
    let is_seen = add(Node::Apply(Function::Or, vec![is_earlier, is_ancestor]));
    graph.mask_mod = Some(graph.mask_mod.map_or(is_seen, |own| add(Node::Apply(Function::And, vec![own, is_seen]))));
    Functions::new(graph, &numbers, &tensors).map(Some)
}
