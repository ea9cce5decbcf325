"""Names the sections of verl's config, and says which of them a recipe uses."""

from pitstop.importers.rules import RecipeSettings

ACTOR, MODEL = "actor_rollout_ref.actor", "actor_rollout_ref.model"
ROLLOUT, REF = "actor_rollout_ref.rollout", "actor_rollout_ref.ref"
OPTIM, CORRECTION = f"{ACTOR}.optim", "algorithm.rollout_correction"
DISTILL = "distillation.distillation_loss"


def on_megatron(settings: RecipeSettings) -> bool:
    return "megatron" in (settings.peek("model_engine"), settings.peek(f"{ACTOR}.strategy"))


def has_critic(settings: RecipeSettings) -> bool:
    return settings.peek("algorithm.adv_estimator") == "gae" and not distils(settings)


def distils(settings: RecipeSettings) -> bool:
    return bool(settings.peek("distillation.enabled"))


def newest(settings: RecipeSettings, key: str, older: str) -> str:
    """Returns the key that holds a setting. verl still reads some under older names, which then take precedence."""
    return older if settings.given.get(older) is not None else key
