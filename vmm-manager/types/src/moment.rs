//! A time as people write it, in a flag or a query.

use jiff::Timestamp;

pub fn parse(text: &str) -> Result<Timestamp, &'static str> {
    // In a query, a `+` that is not escaped arrives as a space.
    let with_plus =
        || text.rsplit_once(' ').and_then(|(time, offset)| format!("{time}+{offset}").parse().ok());
    let midnight = || format!("{text}T00:00:00Z").parse().ok();
    let time = text.parse().ok().or_else(midnight).or_else(with_plus);
    time.filter(|time: &Timestamp| time.as_second() >= 0)
        .ok_or("must be a date such as 2030-01-31, or a time with its zone such as 2030-01-31T12:00:00Z, from 1970 on")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_date_is_its_midnight_in_utc_and_a_time_needs_a_zone() {
        for text in
            ["2030-01-31", "2030-01-31T00:00:00Z", "2030-01-31T02:00:00+02:00", "2030-01-31T02:00:00 02:00"]
        {
            assert_eq!(parse(text).unwrap().to_string(), "2030-01-31T00:00:00Z");
        }
        assert!(
            ["2030-01-31T12:00:00", "2030-01-31 12:00", "01/02/2030", ""]
                .iter()
                .all(|text| parse(text).is_err())
        );
    }
}
