//! Finding the grants and filters that do not fit the events that they are applied to.

use std::collections::BTreeSet;

use crate::filter::eval::{Evaluator, Purpose};
use crate::filter::expr::{Expr, Operand};
use crate::filter::value::{Value, elements};
use crate::{Filter, ParsedEvent, Path, Scope, UnknownCause};

/// How many events of one grant have their arrays examined. Examining all would double the cost of a nested filter.
const ARRAY_SAMPLE: u32 = 1000;

/// An observer of events that finds likely mistakes in grants and filters, such as a field that no event has. It costs
/// nothing once every test has been true or false for some event.
pub struct Diagnosis {
    /// The tests that have been unknown for every event so far, each with whether it is negated, its subject and the
    /// most specific reason.
    unknown: Vec<(Expr, bool, Operand, UnknownCause)>,
    /// The expected fields that no event has had so far.
    unseen: BTreeSet<Path>,
    /// Nested paths that some event had as one name with dots in it.
    dotted: BTreeSet<Path>,
    arrays: Vec<ArrayWatch>,
    /// The arrays in which some elements passed a grant's test and others did not.
    mixed_arrays: BTreeSet<Path>,
    has_events: bool,
}

/// A likely mistake in a grant or a filter. It names a field, and never a constant.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Finding {
    /// No event had the field. `quoted` is a name with dots that one had instead.
    NoSuchField { path: Path, quoted: Option<Path> },
    /// A test of this subject was unknown for every event.
    AlwaysUnknown { subject: String, cause: UnknownCause },
    /// A grant passed an event for one element of this array, and shows the others too.
    ShowsOtherElements(Path),
}

/// The tests of one grant that may pass an event for one element of an array while the grant shows all the elements.
struct ArrayWatch {
    filter: Filter,
    /// The path to what may be an array, and a positive test whose path starts at one of its elements.
    tests: Vec<(Path, Expr)>,
    events_left: u32,
}

impl Diagnosis {
    /// Watches the filters of these scopes, and the fields that they give pseudonyms.
    pub fn new<'a>(scopes: impl IntoIterator<Item = &'a Scope>) -> Self {
        let (unknown, unseen, dotted, arrays, mixed_arrays) = Default::default();
        let mut this = Self { unknown, unseen, dotted, arrays, mixed_arrays, has_events: false };
        for scope in scopes {
            this.expect(scope.pseudonyms.iter().flat_map(|list| list.fields.paths().cloned()));
            let Some(filter) = &scope.filter else { continue };
            let mut watch = ArrayWatch { filter: filter.clone(), tests: Vec::new(), events_left: ARRAY_SAMPLE };
            this.add_tests(&filter.expr, false, &[], &mut watch.tests);
            watch.tests.retain(|(array, _)| scope.fields.as_ref().is_none_or(|shown| shown.touches(array.names())));
            this.arrays.extend((!watch.tests.is_empty()).then_some(watch));
        }
        this
    }

    /// Also watches the tests of a filter that is not a reader's grant.
    pub fn watch(&mut self, filter: &Filter) {
        self.add_tests(&filter.expr, false, &[], &mut Vec::new());
    }

    /// Also reports those of these fields that no event has.
    pub fn expect(&mut self, paths: impl IntoIterator<Item = Path>) {
        self.unseen.extend(paths);
    }

    /// Whether further events can change the findings.
    pub fn is_open(&self) -> bool {
        !self.unknown.is_empty() || !self.unseen.is_empty() || !self.arrays.is_empty()
    }

    /// Takes one more event into account.
    pub fn observe(&mut self, parsed: &ParsedEvent<'_>) {
        let (evaluator, fields) = (Evaluator::new(parsed, Purpose::Selecting), parsed.fields());
        self.has_events = true;
        self.unknown.retain_mut(|(test, negated, _, cause)| {
            let latest = Evaluator::new(parsed, Purpose::Selecting).truth(test, *negated).err();
            latest.map(|latest| *cause = latest.max(*cause)).is_some()
        });
        self.unseen.retain(|path| path.values(fields).iter().all(Option::is_none));
        let tested = self.unknown.iter().filter_map(|(_, _, subject, _)| subject.path());
        let dotted = self.unseen.iter().chain(tested).filter(|path| path.0.len() > 1 && !self.dotted.contains(path));
        let dotted: Vec<Path> = dotted.filter(|path| fields.get(&path.0.join(".")).is_some()).cloned().collect();
        self.dotted.extend(dotted);
        for watch in self.arrays.iter_mut().filter(|watch| watch.filter.passes(parsed, Purpose::Reading)) {
            watch.events_left -= 1;
            let is_mixed = |(array, test): &mut (Path, Expr)| {
                let elements = elements(array.values(fields));
                let passes = |one: &&Value<'_>| matches!(one, Value::Object(object) if evaluator.within(object).truth(test, false) == Ok(true));
                let passed = elements.iter().filter(passes).count();
                passed > 0 && passed < elements.len()
            };
            self.mixed_arrays.extend(watch.tests.extract_if(.., is_mixed).map(|(array, _)| array));
        }
        self.arrays.retain(|watch| watch.events_left > 0 && !watch.tests.is_empty());
    }

    /// The findings so far, each once however many views it concerns. There are none before the first event.
    pub fn findings(&self) -> BTreeSet<Finding> {
        let missing = |path: &Path| Finding::NoSuchField {
            path: path.clone(),
            quoted: self.dotted.contains(path).then(|| Path(vec![path.0.join(".")])),
        };
        let unknown = self.unknown.iter().map(|(_, _, subject, cause)| match subject.path() {
            Some(path) if self.dotted.contains(path) => missing(path),
            _ => Finding::AlwaysUnknown { subject: subject.to_string(), cause: *cause },
        });
        let is_tested = |path: &&Path| self.unknown.iter().any(|(_, _, subject, _)| subject.path() == Some(path));
        let unseen = self.unseen.iter().filter(|path| !is_tested(path)).map(missing);
        let is_outermost =
            |path: &&Path| !self.mixed_arrays.iter().any(|other| other != *path && path.0.starts_with(&other.0));
        let arrays = self.mixed_arrays.iter().filter(is_outermost).cloned().map(Finding::ShowsOtherElements);
        unknown.chain(unseen).chain(arrays).filter(|_| self.has_events).collect()
    }

    /// Starts to watch each test in `expr`. `base` has the path of each enclosing `ANY`, and `in_arrays` gets the tests
    /// for an [`ArrayWatch`].
    fn add_tests(&mut self, expr: &Expr, negated: bool, base: &[&Path], in_arrays: &mut Vec<(Path, Expr)>) {
        let (subject, test) = match expr {
            Expr::And(terms) | Expr::Or(terms) => {
                return terms.iter().for_each(|term| self.add_tests(term, negated, base, in_arrays));
            }
            Expr::Not(inner) => return self.add_tests(inner, !negated, base, in_arrays),
            Expr::Any(path, inner) => return self.add_tests(inner, negated, &[base, &[path]].concat(), in_arrays),
            Expr::Test(subject, test) => (subject, test),
        };
        let Some(named) = [subject].into_iter().chain(test.operands()).find(|one| !one.is_literal()) else { return };
        let whole = base.iter().rev().fold(expr.clone(), |inner, path| Expr::Any((*path).clone(), inner.into()));
        let Some(path) = named.path() else {
            return self.unknown.push((whole, negated, named.clone(), UnknownCause::Absent));
        };
        let names: Vec<String> = base.iter().chain([&path]).flat_map(|path| path.0.iter().cloned()).collect();
        self.unknown.push((whole, negated, Operand::Field(Path(names.clone())), UnknownCause::Absent));
        if negated != test.is_negative() || !test.operands().into_iter().all(Operand::is_literal) {
            return;
        }
        for (array, rest) in (1..names.len()).map(|length| names.split_at(length)) {
            let test = Expr::Test(Operand::Field(Path(rest.into())), test.clone());
            let test = if negated { Expr::Not(test.into()) } else { test };
            in_arrays.push((Path(array.into()), test));
        }
    }
}
