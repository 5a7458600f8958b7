//! Carries decisions from the pass over the syntax tree to the pass over the instructions.

use super::compare::Operator;
use super::probe::Probe;
use super::truth::CONDITION;

/// A filter that `rewrite` wraps around an operand, and that `instrument` removes or replaces.
///
/// The engine compiles a filter to one instruction right after its operand's, and keeps only its name. Each name is in
/// angle brackets, which no template can write. Every marker also hides its operand from constant folding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Marker {
    /// Only hides the operand.
    NoFold,
    /// The operand is a condition, and is replaced with its truth.
    Condition,
    /// The operand is `b` in `a < b < c`, and this is the operator before it.
    ChainOperand(Operator),
    /// The operand is charged for before the engine goes through it.
    Probe(Probe),
}

impl Marker {
    /// Returns `None` for a filter that the template's author wrote.
    pub fn from_name(name: &str) -> Option<Marker> {
        let probes = Probe::ALL.into_iter().map(Marker::Probe);
        let chain_operands = Operator::ALL.into_iter().map(Marker::ChainOperand);
        let plain = [Marker::NoFold, Marker::Condition];
        plain.into_iter().chain(probes).chain(chain_operands).find(|marker| marker.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Marker::NoFold => "<no-fold>",
            Marker::Condition => CONDITION,
            Marker::Probe(probe) => probe.name(),
            Marker::ChainOperand(Operator::Eq) => "<chain-eq>",
            Marker::ChainOperand(Operator::Ne) => "<chain-ne>",
            Marker::ChainOperand(Operator::Lt) => "<chain-lt>",
            Marker::ChainOperand(Operator::Le) => "<chain-le>",
            Marker::ChainOperand(Operator::Gt) => "<chain-gt>",
            Marker::ChainOperand(Operator::Ge) => "<chain-ge>",
            Marker::ChainOperand(Operator::In) => "<chain-in>",
            Marker::ChainOperand(Operator::NotIn) => "<chain-not-in>",
        }
    }
}
