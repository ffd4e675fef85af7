//! The parts of a `WHERE` clause that several tables share.

use embercell_policy::Scope;

use crate::sql::{Sql, sql};

/// `start`, and a `WHERE` to which any `AND` can be added.
pub fn within(start: &'static str, scope: Scope<'_>) -> Sql {
    let mut query = sql!(start);
    push_scope(query.push(" WHERE 1 = 1"), scope);
    query
}

/// As [`within`], and also the rows that are shared with the scope's tenant.
pub fn shown_in(start: &'static str, scope: Scope<'_>) -> Sql {
    let mut query = within(start, Scope { owner: None, ..scope });
    if let Some(owner) = scope.owner {
        query.bind(" AND (visibility = 'tenant' OR owner = ", owner).push(")");
    }
    query
}

/// Keeps a caller from seeing what is not theirs.
pub fn push_scope(query: &mut Sql, scope: Scope<'_>) {
    query.bind_some(" AND tenant = ", scope.tenant).bind_some(" AND owner = ", scope.owner);
}

/// A row must have every label. `of_row` selects its rows in their table, and ends in a condition.
pub fn push_labels(query: &mut Sql, of_row: &'static str, labels: &[(String, String)]) {
    for (name, value) in labels {
        query
            .push(" AND EXISTS (")
            .push(of_row)
            .bind(" AND name = ", name)
            .bind(" AND value = ", value)
            .push(")");
    }
}

/// A row must have one of the states, if there are any.
pub fn push_states(query: &mut Sql, states: &[impl ToString]) {
    for (position, state) in states.iter().enumerate() {
        query.bind(if position == 0 { " AND state IN (" } else { ", " }, state.to_string());
    }
    query.push(if states.is_empty() { "" } else { ")" });
}
