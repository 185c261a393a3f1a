//! A session in which one query has a rule of its own.

use std::any::Any;
use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::{CatalogProviderList, Session};
use datafusion::common::config::TableOptions;
use datafusion::common::{DFSchema, Result};
use datafusion::execution::TaskContext;
use datafusion::execution::context::{ExecutionProps, QueryPlanner};
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::logical_expr::registry::ExtensionTypeRegistryRef;
use datafusion::logical_expr::{
    AggregateUDF, Expr, HigherOrderUDF, LogicalPlan, ScalarUDF, WindowUDF,
};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::ensure_requirements::EnsureRequirements;
use datafusion::physical_optimizer::filter_pushdown::FilterPushdown;
use datafusion::physical_optimizer::pushdown_sort::PushdownSort;
use datafusion::physical_optimizer::sanity_checker::SanityCheckPlan;
use datafusion::physical_plan::operator_statistics::StatisticsRegistry;
use datafusion::prelude::SessionConfig;

use super::constants::HideConstants;
use super::offsets::OffsetFences;
use super::sorted_files::SortedFiles;
use super::{CudaRule, Rule};
use crate::pipeline::Plan;

pub(super) struct QuerySession<'a> {
    session: &'a dyn Session,
    rules: Vec<Rule>,
    table_options: Cow<'a, TableOptions>,
}

impl<'a> QuerySession<'a> {
    /// `session`, with what `change` makes of the plugin's rule.
    pub fn new(session: &'a dyn Session, change: impl Fn(&CudaRule) -> CudaRule) -> Self {
        let rules = session.physical_optimizers().iter();
        let rules = rules.map(|rule| {
            CudaRule::cast(rule).map_or_else(|| Arc::clone(rule), |ours| Arc::new(change(ours)))
        });
        Self {
            session,
            rules: rules.collect(),
            table_options: Cow::Borrowed(session.table_options()),
        }
    }

    fn place_of<T: Any>(&self) -> Option<usize> {
        self.rules
            .iter()
            .position(|rule| (&**rule as &dyn Any).is::<T>())
    }

    /// Keeps each `OFFSET` fenced off while DataFusion moves sorts.
    pub fn fence_offsets(&mut self) {
        if let Some(place) = self.place_of::<EnsureRequirements>() {
            self.rules.insert(place + 1, Arc::new(OffsetFences::Remove));
            self.rules.insert(place, Arc::new(OffsetFences::Add));
        }
    }

    pub fn guard_sorted_files(&mut self) {
        let places = (
            self.place_of::<PushdownSort>(),
            self.place_of::<SanityCheckPlan>(),
        );
        if let (Some(first), Some(last)) = places {
            self.rules.insert(last, Arc::new(OffsetFences::Remove));
            self.rules.insert(first, Arc::new(SortedFiles));
        }
    }

    /// Leaves out the rule that gives scans the dynamic filters of the nodes above.
    pub fn skip_dynamic_filters(&mut self) {
        let rule = FilterPushdown::new_post_optimization();
        self.rules.retain(|own| own.name() != rule.name());
    }

    pub fn hide_constants(&mut self) {
        if let Some(place) = self.place_of::<EnsureRequirements>() {
            self.rules.insert(place, Arc::new(HideConstants));
        }
    }
}

macro_rules! passed_on {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        fn $name(&self $(, $argument: $type)*) -> $result {
            self.session.$name($($argument),*)
        }
    )*};
}

#[async_trait]
impl Session for QuerySession<'_> {
    passed_on! {
        session_id() -> &str;
        config() -> &SessionConfig;
        catalog_list() -> Arc<dyn CatalogProviderList>;
        query_planner() -> Arc<dyn QueryPlanner + Send + Sync>;
        optimize(plan: &LogicalPlan) -> Result<LogicalPlan>;
        statistics_registry() -> Option<&StatisticsRegistry>;
        create_physical_expr(expr: Expr, schema: &DFSchema) -> Result<Arc<dyn PhysicalExpr>>;
        scalar_functions() -> &HashMap<String, Arc<ScalarUDF>>;
        higher_order_functions() -> &HashMap<String, Arc<HigherOrderUDF>>;
        aggregate_functions() -> &HashMap<String, Arc<AggregateUDF>>;
        window_functions() -> &HashMap<String, Arc<WindowUDF>>;
        extension_type_registry() -> &ExtensionTypeRegistryRef;
        runtime_env() -> &Arc<RuntimeEnv>;
        execution_props() -> &ExecutionProps;
        as_any() -> &dyn Any;
        task_ctx() -> Arc<TaskContext>;
    }

    fn physical_optimizers(&self) -> &[Rule] {
        &self.rules
    }

    async fn create_physical_plan(&self, plan: &LogicalPlan) -> Result<Plan> {
        self.session.create_physical_plan(plan).await
    }

    fn table_options(&self) -> &TableOptions {
        &self.table_options
    }

    fn table_options_mut(&mut self) -> &mut TableOptions {
        self.table_options.to_mut()
    }
}
