//! A user's function of floats alone, such as the gate of an MLP.

use super::{Extents, Facts, Fault, Graph, Lowered, Node};
use crate::Expr;
use crate::captures::{Captures, Number, Tensor};

struct NoCaptures;

impl Captures for NoCaptures {
    fn number(&self, _: usize) -> Option<Number> {
        None
    }

    fn tensor(&self, _: usize) -> Option<Tensor<'_>> {
        None
    }
}

impl Graph {
    /// The node `score_mod` as a formula of so many [`inputs`](Node::Input) and of literals.
    pub fn elementwise(&self, inputs: usize) -> Result<Expr, Fault> {
        let is_foreign = |node: &&Node| match node {
            Node::Input(index) => *index >= inputs,
            _ => !matches!(node, Node::Integer(_) | Node::Float(_) | Node::Boolean(_) | Node::Apply(..)),
        };
        if let Some(node) = self.nodes.iter().find(is_foreign) {
            return Err(Fault::Value(format!("expected a function of {inputs} floats, got one of {node:?}")));
        }
        let facts = Facts::new(self, &Extents { sequences: 0, heads: 0, queries: [0; 2], keys: 0 }, &NoCaptures)?;
        let formula = Lowered::new(self, &facts, Expr::input(0), 0.into(), 0).score;
        formula.ok_or_else(|| Fault::Value("expected a function with a result, got none".into()))
    }
}
