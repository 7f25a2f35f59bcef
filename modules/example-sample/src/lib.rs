use sealbus_module::{Error, Event, Filter, Parameters};

/// Passes the first of each `every` events. Its state is how many it has seen since one passed.
struct Sample;

impl Filter for Sample {
    fn passes(parameters: Parameters<'_>, _: Event<'_>, state: &mut Vec<u8>) -> Result<bool, Error> {
        let every: u8 = parameters.get("every")?.parse().map_err(|_| Error::BadRequest)?;
        let seen = state.pop().unwrap_or(0);
        state.push((seen + 1).checked_rem(every).ok_or(Error::BadRequest)?);
        Ok(seen == 0)
    }
}

sealbus_module::export!(filter: Sample);
