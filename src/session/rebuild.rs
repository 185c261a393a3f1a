//! Rebuilds a session's state with its functions as they were.
//!
//! DataFusion's builder registers them again in a random order, and each takes all its aliases. So
//! a built-in could take back a name that the user has given to another function, or removed.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::catalog::MemoryCatalogProviderList;
use datafusion::common::Result;
use datafusion::execution::{FunctionRegistry, SessionState, SessionStateBuilder};

use crate::planner::CudaRule;

use crate::planner::Rule;

/// The builder's physical rules: those that it starts from, and those that it adds.
pub(super) fn for_rule_lists(
    builder: &mut SessionStateBuilder,
    mut visit: impl FnMut(&mut Vec<Rule>),
) {
    if let Some(optimizer) = builder.physical_optimizers() {
        visit(&mut optimizer.rules);
    }
    builder
        .physical_optimizer_rules()
        .iter_mut()
        .for_each(visit);
}

/// Whether `state` has statements that [`rebuilt`] would drop. DataFusion shows them only as the last field of `Debug`.
pub(super) fn has_prepared_statements(state: &SessionState) -> bool {
    // The tables would print their rows.
    let mut state = state.clone();
    state.register_catalog_list(Arc::new(MemoryCatalogProviderList::new()));
    !format!("{state:?}").ends_with("prepared_plans: {} }")
}

/// `state`, after `change`.
pub(super) fn rebuilt(
    state: &SessionState,
    change: impl FnOnce(SessionStateBuilder) -> Result<SessionStateBuilder>,
) -> Result<SessionState> {
    let builder = SessionStateBuilder::new_from_existing(state.clone())
        .with_session_id(state.session_id().to_owned())
        .with_scalar_functions(Vec::new())
        .with_higher_order_functions(Vec::new())
        .with_aggregate_functions(Vec::new())
        .with_window_functions(Vec::new());
    let mut new = change(builder)?.build();
    // The builder turned this off, to keep the catalog. A session that copies the config needs it.
    let makes_catalog = state.config().create_default_catalog_and_schema();
    new.config_mut()
        .options_mut()
        .catalog
        .create_default_catalog_and_schema = makes_catalog;
    macro_rules! restore {
        ($functions:ident, $register:ident, $deregister:ident) => {
            for (function, removed) in history(state.$functions(), |f| (f.name(), f.aliases())) {
                new.$register(Arc::clone(function))?;
                removed.map(|name| new.$deregister(name)).transpose()?;
            }
        };
    }
    restore!(scalar_functions, register_udf, deregister_udf);
    restore!(
        higher_order_functions,
        register_higher_order_function,
        deregister_higher_order_function
    );
    restore!(aggregate_functions, register_udaf, deregister_udaf);
    restore!(window_functions, register_udwf, deregister_udwf);
    Ok(new)
}

/// The functions of `owners`, each before those that took one of its names, and with the name by
/// which it was deregistered, if it was.
fn history<'a, F>(
    owners: &'a HashMap<String, Arc<F>>,
    names: impl Fn(&'a F) -> (&'a str, &'a [String]),
) -> Vec<(&'a Arc<F>, Option<&'a str>)> {
    let all_names = |function: &'a Arc<F>| {
        let (name, aliases) = names(function);
        aliases.iter().map(String::as_str).chain([name])
    };
    let mut left = HashMap::<_, _>::from_iter(owners.values().map(|f| (Arc::as_ptr(f), f)));
    let mut latest_first = Vec::new();
    while !left.is_empty() {
        let has_lost_to_one_left = |function: &&'a Arc<F>| {
            let mut takers = all_names(function).filter_map(|name| owners.get(name));
            takers.any(|taker| {
                !Arc::ptr_eq(taker, function) && left.contains_key(&Arc::as_ptr(taker))
            })
        };
        let mut last = Vec::from_iter(left.values().copied().filter(|f| !has_lost_to_one_left(f)));
        if last.is_empty() {
            last.extend(left.values());
        }
        for function in last {
            left.remove(&Arc::as_ptr(function));
            // Deregistering takes all of a function's aliases.
            let is_own = |name: &String| owners.get(name).is_some_and(|f| Arc::ptr_eq(f, function));
            let has_alias = names(function).1.iter().any(is_own);
            let removed =
                all_names(function).find(|name| !has_alias && !owners.contains_key(*name));
            latest_first.push((function, removed));
        }
    }
    latest_first.into_iter().rev().collect()
}

/// `state`, with what `change` makes of the plugin's rule.
pub(super) fn with_rule(
    state: &SessionState,
    change: impl Fn(&CudaRule) -> CudaRule,
) -> Result<SessionState> {
    rebuilt(state, |mut builder| {
        for_rule_lists(&mut builder, |rules| {
            for rule in rules {
                if let Some(ours) = CudaRule::cast(rule) {
                    *rule = Arc::new(change(ours));
                }
            }
        });
        Ok(builder)
    })
}
