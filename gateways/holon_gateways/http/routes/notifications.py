"""Notifications."""

from fastapi import APIRouter

router = APIRouter(tags=["notifications"])
