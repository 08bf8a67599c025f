//! Shares out what a round took beyond its decoding, among the prompts that may have been worked on.
//!
//! What was seen beats what was expected: the claims are scaled to the time that there was. But no prompt is
//! given more than it could cost, and what is left over is nobody's.

/// How sure it is that a prompt was in the round.
#[derive(Clone, Copy, PartialEq)]
pub enum Footing {
    /// Its first output ended the round, or ends the run of slow rounds that this one is part of.
    Firm,
    /// Nothing shows when it was worked on. Such prompts take what the firm ones leave, in their order.
    Possible,
    /// It seems to have been in later rounds only. Such prompts take, in their order, what the others cannot have.
    Unlikely,
}

#[derive(Clone, Copy)]
pub struct Claim {
    pub footing: Footing,
    /// What remains of its expected work, and of the most that it could cost.
    pub expected: f64,
    pub most: f64,
}

/// The share of each claim. With `is_modelled`, expectations are good to about a third; otherwise only their
/// ratios mean anything.
pub fn share_out(excess: f64, claims: &[Claim], is_modelled: bool) -> Vec<f64> {
    let likely: Vec<_> =
        claims.iter().copied().filter(|claim| claim.footing != Footing::Unlikely).collect();
    let mut shares = share_among_likely(excess, &likely, is_modelled).into_iter();
    let mut left = excess - shares.as_slice().iter().sum::<f64>();
    let share = |claim: &Claim| {
        if claim.footing != Footing::Unlikely {
            return shares.next().unwrap_or(0.0);
        }
        let taken = left.min(room(claim)).max(0.0);
        left -= taken;
        taken
    };
    claims.iter().map(share).collect()
}

fn room(claim: &Claim) -> f64 {
    claim.most.max(claim.expected).max(0.01)
}

fn share_among_likely(excess: f64, claims: &[Claim], is_modelled: bool) -> Vec<f64> {
    let firm =
        |claim: &Claim| if claim.footing == Footing::Firm { claim.expected.max(0.01) } else { 0.0 };
    let mut left = excess - claims.iter().map(firm).sum::<f64>();
    let mut first_cut = |claim: &Claim| {
        let taken =
            if claim.footing == Footing::Firm { 0.0 } else { claim.expected.min(left).max(0.0) };
        left -= taken;
        firm(claim) + taken
    };
    let mut shares: Vec<_> = claims.iter().map(&mut first_cut).collect();
    let scale = (excess / shares.iter().sum::<f64>().max(1e-9)).min(if is_modelled {
        1.15
    } else {
        f64::MAX
    });
    if excess > claims.iter().map(room).sum() {
        // Something else took the time, so there is no telling what the prompts did.
        return shares;
    }
    for (share, claim) in shares.iter_mut().zip(claims) {
        *share = (*share * scale).min(room(claim));
    }
    // The rest is most likely a prompt's whose size is least sure.
    let rest = excess - shares.iter().sum::<f64>();
    let doubts: Vec<_> =
        claims.iter().zip(&shares).map(|(claim, share)| room(claim) - share).collect();
    let all_doubt: f64 = doubts.iter().map(|doubt| doubt * doubt).sum();
    for (share, doubt) in shares.iter_mut().zip(doubts) {
        *share += (rest * doubt * doubt / all_doubt.max(1e-9)).min(doubt);
    }
    shares
}

#[cfg(test)]
mod tests {
    use super::Footing::{Firm, Possible};
    use super::*;

    fn shares(excess: f64, claims: &[(Footing, f64, f64)]) -> Vec<i64> {
        let claims: Vec<_> = claims
            .iter()
            .map(|&(footing, expected, most)| Claim { footing, expected, most })
            .collect();
        share_out(excess, &claims, true).iter().map(|share| share.round() as i64).collect()
    }

    #[test]
    fn claims_are_scaled_to_what_was_seen_and_never_past_what_they_could_cost() {
        assert_eq!(shares(90.0, &[(Firm, 20.0, 60.0), (Firm, 80.0, 220.0)]), [18, 72]);
        assert_eq!(shares(350.0, &[(Firm, 2.0, 55.0)]), [2]);
        assert_eq!(shares(400.0, &[(Firm, 20.0, 60.0), (Possible, 900.0, 2300.0)]), [20, 380]);
        // A turn that should have been cached, and was not.
        assert_eq!(shares(900.0, &[(Firm, 20.0, 60.0), (Firm, 40.0, 2300.0)]), [23, 877]);
    }
}
