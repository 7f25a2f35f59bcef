//! What an expression mentions: its fields, its constants and its negations.

use std::collections::BTreeSet;

use super::expr::{Expr, Operand, Test};
use crate::{Fields, Path};

impl Expr {
    /// Each test, with its subject.
    pub(super) fn tests(&self) -> Vec<(&Operand, &Test)> {
        match self {
            Self::And(terms) | Self::Or(terms) => terms.iter().flat_map(Self::tests).collect(),
            Self::Not(inner) | Self::Any(_, inner) => inner.tests(),
            Self::Test(subject, test) => vec![(subject, test)],
        }
    }

    pub(super) fn operands(&self) -> Vec<&Operand> {
        self.tests().into_iter().flat_map(|(subject, test)| [subject].into_iter().chain(test.operands())).collect()
    }

    pub(super) fn has_negation(&self) -> bool {
        match self {
            Self::And(terms) | Self::Or(terms) => terms.iter().any(Self::has_negation),
            Self::Not(_) => true,
            Self::Any(_, inner) => inner.has_negation(),
            Self::Test(_, test) => test.is_negative(),
        }
    }

    /// Adds each constant as a pair of texts: its test's subject, and the constant.
    pub(super) fn collect_constants(&self, constants: &mut BTreeSet<(String, String)>) {
        match self {
            Self::And(terms) | Self::Or(terms) => terms.iter().for_each(|term| term.collect_constants(constants)),
            Self::Not(inner) | Self::Any(_, inner) => inner.collect_constants(constants),
            Self::Test(subject, test @ (Test::Like { .. } | Test::Topic(_))) => {
                constants.insert((subject.to_string(), test.to_string()));
            }
            Self::Test(subject, test) => {
                let literals = [subject].into_iter().chain(test.operands()).filter(|one| one.is_literal());
                constants.extend(literals.map(|literal| (subject.to_string(), literal.to_string())));
            }
        }
    }

    /// Adds all that the expression reads to `read`. `base` is the path of the enclosing `ANY`s.
    pub(super) fn collect_reads(&self, base: &[String], read: &mut Fields) {
        match self {
            Self::And(terms) | Self::Or(terms) => terms.iter().for_each(|term| term.collect_reads(base, read)),
            Self::Not(inner) => inner.collect_reads(base, read),
            Self::Any(path, inner) => inner.collect_reads(&[base, &path.0].concat(), read),
            Self::Test(subject, test) => {
                let operands: Vec<&Operand> = [subject].into_iter().chain(test.operands()).collect();
                // Inside ANY, even a test that reads no field shows whether there is an element.
                if !base.is_empty() && !operands.iter().any(|operand| matches!(operand, Operand::Field(_))) {
                    read.paths.insert(Path(base.to_vec()));
                }
                for operand in operands {
                    match operand {
                        Operand::Field(path) => _ = read.paths.insert(Path([base, &path.0].concat())),
                        Operand::Topic | Operand::TopicLevel(_) => read.topic = true,
                        Operand::Time => read.time = true,
                        _ => {}
                    }
                }
            }
        }
    }
}
