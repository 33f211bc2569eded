//! A [`Graph`] from formulas in postfix notation, in which the lab's suites and the tests write their functions.

use super::{Function, Graph, Node};
use crate::captures::Number;

impl Graph {
    /// From a score function and a mask function; an empty one is none.
    /// Numbers are captured, and come back beside the graph. `[0]` reads tensor 0, whose axes `ranks` counts.
    ///
    /// This is `score + table[query − key] / 2`: `score query key sub [0] 2 div add`.
    pub fn from_postfix(formulas: [&str; 2], ranks: &[usize]) -> (Self, Vec<Number>) {
        let (mut graph, mut numbers) = (Self::default(), Vec::new());
        [graph.score_mod, graph.mask_mod] = formulas.map(|formula| {
            let mut stack = Vec::new();
            for word in formula.split_whitespace() {
                let mut operands = |count: usize| stack.split_off(stack.len() - count);
                if let Ok(number) = word.parse().map(Number::Integer).or(word.parse().map(Number::Float)) {
                    graph.nodes.push(Node::Number(numbers.len()));
                    numbers.push(number);
                } else if let Ok(tensor) = word.trim_matches(['[', ']']).parse::<usize>() {
                    graph.nodes.push(Node::Load(tensor, operands(ranks[tensor])));
                } else if let Some(&function) = Function::ALL.iter().find(|function| function.name() == word) {
                    graph.nodes.push(Node::Apply(function, operands(function.operands())));
                } else {
                    graph.add(word).unwrap_or_else(|| panic!("expected a word of a formula, got {word:?}"));
                }
                stack.push(graph.nodes.len() - 1);
            }
            assert!(stack.len() <= 1, "expected one result of {formula:?}, got {}", stack.len());
            stack.pop()
        });
        (graph, numbers)
    }
}
