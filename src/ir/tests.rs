use super::operations::Operation;
use super::*;

fn column(index: usize, kind: Kind) -> Term {
    call!(Early, Term::argument(index).load(kind, Term::row()))
}

fn of_words(words: Vec<Term>) -> Program {
    Program {
        arguments: 400,
        statements: Vec::new(),
        output: Output::Words(words),
    }
}

#[test]
fn each_operation_names_all_its_operands() {
    for operation in Operation::all() {
        let code = operation.code(|index| format!("<{index}>"));
        let named = (0..10).filter(|index| code.contains(&format!("<{index}>")));
        assert!(named.eq(0..operation.operands().count()), "{code}");
    }
}

#[test]
fn a_term_is_computed_once_and_only_if_it_is_needed() {
    let square = || column(0, Kind::U64) * column(0, Kind::U64);
    let _unused = square() + 1;
    let source = of_words(vec![square(), square()]).cuda();
    assert_eq!(
        (source.matches(" * ").count(), source.matches(" + ").count()),
        (1, 0),
        "{source}"
    );
}

#[test]
fn constants_wrap_as_the_device_would() {
    let constant = |kind, number| Term::number(Kind::I128, number).to(kind).constant();
    assert_eq!(constant(Kind::I8, 200), Some(-56));
    assert_eq!(constant(Kind::U32, -1), Some(u32::MAX.into()));
    assert_eq!(constant(Kind::Bool, 256), Some(1));
    assert_eq!(Term::from(-1).word(0).constant(), Some(u64::MAX.into()));
}

#[test]
fn long_chains_and_wide_rows_hold_few_registers() {
    let columns = || (0..400).map(|index| column(index, Kind::U64));

    let chain =
        (0..100_000_usize).fold(Term::row(), |rest, n| Term::row().is(n).choose(n + 1, rest));
    for words in [vec![chain], columns().collect()] {
        let bytes = of_words(words).bytecode(Pass::Whole).register_bytes();
        assert!(bytes <= 4 << 10, "{bytes}");
    }
}

#[test]
fn no_variable_is_a_constant_for_nvrtc_to_evaluate() {
    let source = of_words(vec![column(0, Kind::U64) + 1]).cuda();
    assert!(
        source.contains("    u64 v") && !source.contains("    const "),
        "{source}"
    );
}
