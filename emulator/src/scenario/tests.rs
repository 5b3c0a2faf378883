use super::*;

#[test]
fn each_builtin_is_described_and_reads_back_from_its_display() {
    for name in Scenario::builtins() {
        let scenario = Scenario::builtin(name).unwrap_or_else(|error| panic!("{name}: {error}"));
        assert!(!scenario.description().is_empty(), "{name}");
        assert_eq!(Scenario::parse(&scenario.to_string()), Ok(scenario));
    }
}
