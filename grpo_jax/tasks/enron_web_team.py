"""The coordinator, the email agent and the web agent: what each is told, and its tools."""

from grpo_jax.agents.coordinator import Specialist, Team
from grpo_jax.tools.email import UNKNOWN, MailTools
from grpo_jax.tools.web import WebTools

RENAMED = "now called"
COORDINATOR = (
    "Ask mail first. If it has no answer, ask web, by the new name if there is one. "
    f"Reply: answer [mail], answer [web], or {UNKNOWN}"
)
EMAIL_AGENT = f"Search the mail. Reply: the answer, {RENAMED} NAME, or {UNKNOWN}"
WEB_AGENT = f"Search the web. Reply: the answer, or {UNKNOWN}"


def team(mail: MailTools, web: WebTools) -> Team:
    specialists = (
        Specialist("mail", "Ask the email agent.", mail.environment(EMAIL_AGENT)),
        Specialist("web", "Ask the web agent.", web.environment(WEB_AGENT)),
    )
    return Team(COORDINATOR, specialists)
