//! The list of code that brokers may run.

use sealbus_model::Time;
use sealbus_proto::wire::attest::{Measurement, Platform};

use super::tables::{Allowance, Measured, OWNER};
use crate::state::{Change, Draft, PolicyError, State, require};

const MAX_ALLOWANCES: usize = 256;

impl Draft<'_> {
    /// Lets brokers run code with this measurement. Allowing a measurement again replaces its terms.
    pub fn allow(&mut self, allowance: Allowance) -> Result<(), PolicyError> {
        require(allowance.until.is_none_or(|until| until > self.now), "the allowance would already have expired")?;
        let all = self.state.settings.edit_allowances(OWNER);
        all.retain(|known| known.measurement != allowance.measurement);
        require(all.len() < MAX_ALLOWANCES, "at most 256 measurements can be allowed")?;
        all.push(allowance.clone());
        self.changes.push(Change::MeasurementAllowed(allowance));
        Ok(())
    }

    /// Takes a measurement off the list. Brokers that run it lose their attestation in `finish`.
    pub fn deny(&mut self, measurement: &Measurement) -> Result<(), PolicyError> {
        let all = self.state.settings.edit_allowances(OWNER);
        let removed = all.extract_if(.., |known| known.measurement == *measurement).count();
        self.changes.push(Change::MeasurementDenied(measurement.clone()));
        require(removed > 0, PolicyError::NoSuchMeasurement)
    }
}

/// Checks what a broker runs against the list. The error is the reason, for the operator.
pub(super) fn check_allowed(state: &State, measured: &Measured, platform: Platform, now: Time) -> Result<(), String> {
    let Measured { measurement, patch_level, concerns } = measured;
    let mut current = state.settings.allowances.iter().filter(|one| one.until.is_none_or(|until| now < until));
    let allowance = current.find(|one| one.measurement == *measurement).ok_or_else(|| {
        format!("its measurement is not on the list; if it is right, run: sealbus attest allow {measurement}")
    })?;
    let unaccepted: Vec<&str> = concerns.difference(&allowance.accepted).map(String::as_str).collect();
    match &allowance.min_patch {
        Some(least) if !patch_level.is_at_least(least) => {
            Err(format!("its patch level is {patch_level}, and at least {least} is required"))
        }
        None if platform == Platform::Snp => Err(format!(
            "AMD gives no verdict on a patch level, so its allowance needs --min-patch; it has {patch_level}"
        )),
        _ if !unaccepted.is_empty() => {
            Err(format!("its platform has concerns that its allowance does not --accept: {}", unaccepted.join(", ")))
        }
        _ => Ok(()),
    }
}

/// Takes every allowance that is not among `kept` off the list, and returns whether there was one.
pub(crate) fn deny_all_but(draft: &mut Draft<'_>, kept: &[Allowance]) -> bool {
    let denied: Vec<_> =
        draft.state.settings.edit_allowances(OWNER).extract_if(.., |one| !kept.contains(one)).collect();
    draft.changes.extend(denied.iter().map(|allowance| Change::MeasurementDenied(allowance.measurement.clone())));
    !denied.is_empty()
}

/// Puts back allowances that a restore had lost. Unlike `Draft::allow`, this checks nothing.
pub(crate) fn restore_allowances(draft: &mut Draft<'_>, lost: Vec<Allowance>) {
    draft.changes.extend(lost.iter().cloned().map(Change::MeasurementAllowed));
    let all = draft.state.settings.edit_allowances(OWNER);
    all.retain(|own| lost.iter().all(|later| later.measurement != own.measurement));
    all.extend(lost);
}
