//! A [`Graph`] as text, which can be an argument of a torch operator.
//!
//! Each statement ends in `;`, and is a name and numbers. All but `score_mod` and `mask_mod` add a node, and nodes count
//! from 0. This is `score + table[h, key]`: `score;head;key;load 0 1 2;add 0 3;score_mod 4;`.

use std::str::FromStr;

use super::{Function, Graph, Node};
use crate::captures::Number;

impl FromStr for Graph {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut graph = Self::default();
        for statement in text.split_terminator(';') {
            graph.add(statement).ok_or_else(|| format!("expected a statement of a function, got {statement:?}"))?;
        }
        Ok(graph)
    }
}

impl Graph {
    /// From a score function and a mask function in postfix notation, for the lab and the tests; an empty one is none.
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

    fn add(&mut self, statement: &str) -> Option<()> {
        let (name, rest) = statement.split_once(' ').unwrap_or((statement, ""));
        let indices = || rest.split_whitespace().map(|word| word.parse().ok()).collect::<Option<Vec<usize>>>();
        let node = match name {
            "score_mod" => return rest.parse().ok().map(|node| self.score_mod = Some(node)),
            "mask_mod" => return rest.parse().ok().map(|node| self.mask_mod = Some(node)),
            "score" => Node::Score,
            "batch" => Node::Sequence,
            "head" => Node::Head,
            "query" => Node::Query,
            "key" => Node::Key,
            "input" => Node::Input(rest.parse().ok()?),
            "number" => Node::Number(rest.parse().ok()?),
            "literal" => match rest {
                "True" | "False" => Node::Boolean(rest == "True"),
                _ => rest.parse().map(Node::Integer).or(rest.parse().map(|it: f64| Node::Float(it.to_bits()))).ok()?,
            },
            "load" => indices()?.split_first().map(|(&tensor, indices)| Node::Load(tensor, indices.to_vec()))?,
            _ => Node::Apply(*Function::ALL.iter().find(|function| function.name() == name)?, indices()?),
        };
        self.nodes.push(node);
        Some(())
    }
}
