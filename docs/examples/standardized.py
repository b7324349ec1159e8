import fednbo


def standardize(logits):
    deviations = logits - logits.mean(-1, keepdim=True)
    return deviations * (deviations.square().mean(-1, keepdim=True) + 1e-6).rsqrt()


class Standardized(fednbo.JointDistillation):
    """Logit standardisation (Sun et al., 2024): distil the z-scores of the logits."""

    capturable_losses = True

    def compute_distillation_loss(self, student_logits, teacher_logits):
        log_student = (standardize(student_logits) / self.temperature).log_softmax(-1)
        log_teacher = (standardize(teacher_logits) / self.temperature).log_softmax(-1)
        return self.temperature**2 * (log_teacher.exp() * (log_teacher - log_student)).sum(-1)
