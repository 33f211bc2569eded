//! A [`Graph`] as text, which can be an argument of a torch operator.
//!
//! Each statement ends in `;`, and is a name and numbers. All but `score_mod` and `mask_mod` add a node, and nodes count
//! from 0. This is `score + table[h, key]`: `score;head;key;load 0 1 2;add 0 3;score_mod 4;`.

use std::str::FromStr;

use super::{Function, Graph, Node};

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
    pub(super) fn add(&mut self, statement: &str) -> Option<()> {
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
