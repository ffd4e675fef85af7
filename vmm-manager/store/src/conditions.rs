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

/// Requires `column` to have one of the values. Adds no condition if there are none.
pub fn push_one_of(query: &mut Sql, column: &'static str, values: &[impl ToString]) {
    let Some((first, rest)) = values.split_first() else { return };
    query.push(" AND ").push(column).bind(" IN (", first.to_string());
    for value in rest {
        query.bind(", ", value.to_string());
    }
    query.push(")");
}
