//! The parts of a `WHERE` clause that several tables share.

use sqlx::{QueryBuilder, Sqlite};

use crate::policy::Scope;

/// `start`, and a `WHERE` to which any `AND` can be added.
pub fn within(start: &'static str, scope: Scope<'_>) -> QueryBuilder<Sqlite> {
    let mut query = QueryBuilder::new(start);
    push_scope(query.push(" WHERE 1 = 1"), scope);
    query
}

/// Keeps a caller from seeing what is not theirs.
pub fn push_scope(query: &mut QueryBuilder<Sqlite>, scope: Scope<'_>) {
    for (condition, value) in [(" AND tenant = ", scope.tenant), (" AND owner = ", scope.owner)] {
        if let Some(value) = value {
            query.push(condition).push_bind(value);
        }
    }
}

/// A row must have every label. `of_row` selects its rows in their table, and ends in a condition.
pub fn push_labels(query: &mut QueryBuilder<Sqlite>, of_row: &'static str, labels: &[(String, String)]) {
    for (name, value) in labels {
        query.push(format_args!(" AND EXISTS ({of_row} AND name = ")).push_bind(name);
        query.push(" AND value = ").push_bind(value).push(")");
    }
}

/// A row must have one of the states, if there are any.
pub fn push_states(query: &mut QueryBuilder<Sqlite>, states: &[impl ToString]) {
    if !states.is_empty() {
        let mut list = query.push(" AND state IN (").separated(", ");
        for state in states {
            list.push_bind(state.to_string());
        }
        query.push(")");
    }
}
