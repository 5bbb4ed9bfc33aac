//! Checks what the upstreams' `fallback` keys say together.

use super::field::Field;
use super::{ConfigError, Placed, Upstream};

/// Also adds a warning to each upstream that can get no request. `map` is `upstreams`, in the same order.
pub(super) fn check(upstreams: &mut [Upstream], map: &Field) -> Result<(), ConfigError> {
    if upstreams.iter().all(|upstream| upstream.matches.is_none) {
        return Err(map.error("every upstream has `match: none`, so no request would be served; remove it from one"));
    }
    upstreams.iter().try_for_each(|upstream| follow(upstream, upstreams))?;
    let named: Vec<_> = upstreams.iter().filter_map(|it| Some(it.fallback.as_ref()?.value.clone())).collect();
    for (upstream, (name, field)) in upstreams.iter_mut().zip(map.entries()?) {
        if upstream.matches.is_none && !named.contains(&upstream.name) {
            let warning =
                format!("with `match: none` it gets no request until another upstream has `fallback: {name}`");
            upstream.warnings.push(field.error(warning));
        }
    }
    Ok(())
}

fn follow(first: &Upstream, all: &[Upstream]) -> Result<(), ConfigError> {
    let (mut chain, mut last) = (vec![first.name.as_str()], first);
    while let Some(Placed { value: name, place }) = &last.fallback {
        let unknown = || {
            let others: Vec<_> = all.iter().map(|it| it.name.as_str()).filter(|it| *it != last.name).collect();
            let hint =
                if others.is_empty() { "add it".to_owned() } else { format!("name one of {}", others.join(", ")) };
            place.error(format!("there is no upstream {name:?}; {hint}. Another host needs an upstream with `servers`"))
        };
        last = all.iter().find(|upstream| upstream.name == *name).ok_or_else(unknown)?;
        let is_a_cycle = chain.contains(&name.as_str());
        chain.push(name);
        if is_a_cycle {
            return Err(place.error(format!("this makes a cycle: {}; remove one `fallback`", chain.join(" -> "))));
        }
    }
    Ok(())
}
